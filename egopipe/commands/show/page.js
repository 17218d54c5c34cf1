"use strict";
// Plays the episode. One frame number decides every image, number and cursor.
const element = (id) => document.getElementById(id);
const episode = JSON.parse(element("data").textContent);
const { length, fps, step, model, moves } = episode;
const lastFrame = Math.max(1, length - 1);
const cameras = [...document.querySelectorAll("#cameras img")];
const views = [...document.querySelectorAll("#views img")];
const plots = [...document.querySelectorAll("#plots figure")].map((figure, number) => ({
  ...episode.plots[number],
  svg: figure.querySelector("svg"),
  readouts: figure.querySelectorAll("output:not(.prediction)"),
  prediction: figure.querySelector(".prediction"),
  cursor: figure.querySelector(".cursor"),
  chunk: figure.querySelector(".predicted"),
}));
const timeLine = document.querySelector("#marks svg");
let frame = -1;
let playing = null; // the time and the frame at which playing began

function pointsOf({ chunks, low, high }, number) {
  const point = (value, ahead) => {
    const across = (100 * (model.starts[number] + model.ahead[ahead])) / lastFrame;
    return `${across.toFixed(2)},${(high > low ? (100 * (high - value)) / (high - low) : 50).toFixed(1)}`;
  };
  const points = chunks[number].slice(0, model.steps[number]).map(point);
  return (points.length > 1 ? points : [...points, ...points]).join(" ");
}

function showPrediction() {
  const number = Math.max(0, model.starts.findLastIndex((start) => start <= frame));
  element("start").textContent = model.starts[number];
  views.forEach((view, camera) => (view.src = model.views[camera][number]));
  // The chunk's step for this frame. There is none before the chunk begins, or after it has ended.
  const since = frame - model.starts[number];
  const ahead = model.ahead.slice(0, model.steps[number]);
  const row = since <= ahead.at(-1) ? ahead.findLastIndex((each) => each <= since) : -1;
  for (const plot of plots.filter((each) => each.chunks)) {
    plot.prediction.value = row < 0 ? "–" : Number(plot.chunks[number][row].toPrecision(4));
    plot.chunk.setAttribute("points", pointsOf(plot, number));
  }
}

function showMarks() {
  const isSet = (name) => episode.spans[name]?.some(([start, stop]) => start < frame + step && frame < stop);
  const byPolicy = isSet("awaiting_policy") ? "the robot waits for the policy" : "the policy acts";
  const actor = isSet("intervention") ? "a person acts" : episode.isAttempt && byPolicy;
  element("acting").textContent = [actor, isSet("success") && "success"].filter(Boolean).join(", ");
  timeLine.querySelector(".cursor").setAttribute("transform", `translate(${(100 * frame) / lastFrame})`);
}

function showMoves(row) {
  for (const path of document.querySelectorAll("#moves path")) {
    path.setAttribute("d", moves.paths[path.getAttribute("class")][row]);
  }
  element("unseen").textContent = moves.notes[row] && `(${moves.notes[row]})`;
}

function goTo(wanted) {
  const row = Math.floor(Math.min(Math.max(wanted, 0), length - 1) / step);
  if (row * step === frame) return;
  frame = row * step;
  element("seek").value = frame;
  element("time").textContent = `frame ${frame}, ${(frame / fps).toFixed(2)} s`;
  element("task").textContent = episode.tasks[episode.taskIndex[row]] ?? "";
  cameras.forEach((image, camera) => (image.src = episode.cameras[camera][row]));
  for (const plot of plots) {
    plot.cursor.setAttribute("transform", `translate(${(100 * frame) / lastFrame})`);
    plot.readouts.forEach((readout, column) => (readout.value = Number(plot.values[column][row].toPrecision(4))));
  }
  if (timeLine) showMarks();
  if (moves) showMoves(row);
  if (model) showPrediction();
}

function setPlaying(isPlaying) {
  const began = (playing = isPlaying ? { time: performance.now(), frame } : null);
  element("play").textContent = isPlaying ? "Pause" : "Play";
  // The clock decides the frame, so a slow computer skips frames and keeps the robot's speed.
  const advance = () => {
    if (playing !== began) return;
    const wanted = began.frame + ((performance.now() - began.time) / 1000) * fps * element("speed").value;
    goTo(wanted);
    if (wanted >= length - 1) setPlaying(false);
    else requestAnimationFrame(advance);
  };
  if (isPlaying) requestAnimationFrame(advance);
}

function toggle() {
  if (!playing && frame + step >= length) goTo(0);
  setPlaying(!playing);
}

function stopAt(wanted) {
  setPlaying(false);
  goTo(wanted);
}

element("play").addEventListener("click", toggle);
element("back").addEventListener("click", () => stopAt(frame - step));
element("forward").addEventListener("click", () => stopAt(frame + step));
element("speed").addEventListener("change", () => setPlaying(playing !== null));
element("seek").addEventListener("input", ({ target }) => stopAt(Number(target.value)));
document.addEventListener("keydown", (event) => {
  const actions = { " ": toggle, ArrowLeft: () => stopAt(frame - step), ArrowRight: () => stopAt(frame + step) };
  // Up and down choose a speed, so left and right step wherever the focus is.
  const isTheControls = event.key === " " && event.target.matches("button, select");
  if (!actions[event.key] || isTheControls || event.altKey || event.metaKey) return;
  event.preventDefault();
  actions[event.key]();
});
for (const svg of document.querySelectorAll("#marks svg, #plots svg")) {
  svg.addEventListener("click", (event) => {
    const { left, width } = svg.getBoundingClientRect();
    stopAt(Math.round(((event.clientX - left) / width) * lastFrame));
  });
}
for (const plot of plots) {
  const path = plot.chunks?.map((_, number) => `M${pointsOf(plot, number)}`).join("");
  plot.svg.querySelector(".predictions").setAttribute("d", path ?? "");
}
goTo(0);
