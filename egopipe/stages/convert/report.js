"use strict";
// Sorting, filtering and ticking the episodes, and singling out a trace.
const { ids, selection } = JSON.parse(document.getElementById("data").textContent);
const table = document.getElementById("episodes");
const body = table.tBodies[0];
const rows = [...body.rows]; // in the order of `ids`, however the table is sorted
const boxOf = (row) => row.cells[0].firstChild;
const tickAll = document.getElementById("tick-all");

const inSight = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      const image = isIntersecting && target.querySelector("img[data-src]");
      if (image) {
        image.src = image.dataset.src;
        inSight.unobserve(target);
      }
    }
  },
  { root: table.parentElement, rootMargin: "400px" },
);
rows.forEach((row) => inSight.observe(row));

const KEYS = {
  order: (cell, position) => position,
  number: (cell) => Number(cell.textContent),
  flags: (cell) => cell.childElementCount,
  text: (cell) => cell.textContent,
};
const collator = new Intl.Collator(undefined, { numeric: true });

function sortBy(heading) {
  const kind = heading.dataset.sort;
  const before = heading.getAttribute("aria-sort");
  const falls = before ? before === "ascending" : kind === "number" || kind === "flags";
  const keyed = rows.map((row, position) => [KEYS[kind](row.cells[heading.cellIndex], position), row]);
  const compare = kind === "text" ? collator.compare : (one, other) => one - other;
  keyed.sort(([one], [other]) => (falls ? compare(other, one) : compare(one, other)));
  table.querySelector("[aria-sort]").removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", falls ? "descending" : "ascending");
  const sorted = document.createDocumentFragment();
  body.replaceChildren();
  keyed.forEach(([, row]) => sorted.append(row));
  body.append(sorted);
  table.parentElement.scrollTop = 0;
}
for (const heading of table.querySelectorAll("[data-sort]")) {
  heading.addEventListener("click", () => sortBy(heading));
}

// JSON's strings are YAML's too, once the characters that YAML forbids or takes for line ends are escaped.
function quoted(text) {
  const escape = (character) => "\\u" + character.charCodeAt(0).toString(16).padStart(4, "0");
  return JSON.stringify(text).replace(/[\x7f-\xa0\u2028\u2029\ufeff\ufffe\uffff]/g, escape);
}

// The browser remembers the ticks by the page's address. One that refuses to store them only forgets them.
const TICKS = `egopipe ticks ${location.pathname}`;
function stored(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}
const remembered = new Set(stored((storage) => JSON.parse(storage.getItem(TICKS))));
ids.forEach((id, position) => (boxOf(rows[position]).checked = remembered.has(id)));

function writeExclusion() {
  const ticked = ids.filter((id, position) => boxOf(rows[position]).checked);
  stored((storage) => storage.setItem(TICKS, JSON.stringify(ticked)));
  const settings = Object.entries({ ...selection, exclude: [...(selection.exclude ?? []), ...ticked] });
  const asYaml = (value) => (Array.isArray(value) ? `[${value.map(quoted).join(", ")}]` : value);
  const pairs = settings.map(([key, value]) => `${key}: ${asYaml(value)}`);
  document.getElementById("exclude").textContent = `episodes: {${pairs.join(", ")}}`;
}
body.addEventListener("change", writeExclusion);
tickAll.addEventListener("change", () => {
  rows.filter((row) => !row.hidden).forEach((row) => (boxOf(row).checked = tickAll.checked));
  writeExclusion();
});
writeExclusion();

const SEARCHED_COLUMNS = [1, 4, 5, 6];
document.getElementById("filter").addEventListener("input", ({ target }) => {
  const wanted = target.value.trim().toLowerCase();
  for (const row of rows) {
    row.hidden = !SEARCHED_COLUMNS.some((column) => row.cells[column].textContent.toLowerCase().includes(wanted));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("shown").textContent = wanted ? `${shown} of ${rows.length}` : "";
  tickAll.checked = false;
});

const legend = [...document.querySelectorAll(".legend button")];
for (const button of legend) {
  button.addEventListener("click", () => {
    const chosen = button.getAttribute("aria-pressed") === "true" ? null : button;
    legend.forEach((each) => each.setAttribute("aria-pressed", each === chosen));
    for (const line of document.querySelectorAll("polyline")) {
      line.classList.toggle("dimmed", chosen !== null && line.dataset.trace !== chosen.dataset.trace);
    }
  });
}
