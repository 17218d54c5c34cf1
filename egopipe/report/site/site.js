// {{ mark }}
"use strict";
// Adds to a finished page what it could not know: its neighbours, its verdict, and whether it is still current.
(() => {
  const folders = new Map(Object.values({{ folders | safe }}).map((folder) => [folder.path, folder]));
  const root = new URL(".", document.currentScript.src);
  const element = (id) => document.getElementById(id);

  function make(name, fields, ...children) {
    const made = Object.assign(document.createElement(name), fields);
    made.append(...children);
    return made;
  }
  const link = (url, text) => make("a", { href: new URL(url, root) }, text);
  const escaped = (path) => path.split("/").map(encodeURIComponent).join("/");
  const toFolder = (folder, text = folder.name) => link(folder.pages[0]?.url ?? `index.html#${escaped(folder.path)}`, text);
  const say = (className, ...parts) => element("news").append(make("p", { className }, ...parts));

  // The page's address tells which it is, so a run that is copied or renamed keeps working.
  const frame = element("frame");
  const depth = root.pathname.split("/").length - 1;
  const address = decodeURIComponent(frame ? location.search.slice(1) : location.pathname.split("/").slice(depth).join("/"));
  const kept = address.match(/^(.*)\/history\/([0-9a-f]{20}[^/]*)(\/[^/]*)$/);
  const path = kept ? kept[1] + kept[3] : address;
  const here = [...folders.values()].filter((folder) => path.startsWith(`${folder.path}/`)).sort((a, b) => b.path.length - a.path.length)[0];
  if (!here) return;
  const file = path.slice(here.path.length + 1);
  const page = here.pages.find((each) => each.file === file);
  const shows = JSON.parse(document.querySelector('meta[name="shows"]')?.content ?? "{}");

  function addTrail(folder) {
    if (folder.parent) addTrail(folders.get(folder.parent));
    element("trail").append(toFolder(folder));
  }

  function addTabs() {
    for (const each of here.pages.length > 1 ? here.pages : []) {
      const tab = link(each.url, each.title);
      if (each === page && !kept) tab.setAttribute("aria-current", "page");
      element("tabs").append(tab);
    }
  }

  function addVerdicts() {
    for (const { text, mood, file: from } of here.verdicts.filter((each) => each.file && each.file !== file)) {
      const source = here.pages.find((each) => each.file === from);
      say(`finding ${mood}`, `${text} `, link(source.url, source.title));
    }
    if (here.next_command) say("finding open", "Not evaluated yet. Run ", make("code", {}, here.next_command), ".");
  }

  function addStates(folder, stage) {
    for (const state of folder.states.filter((each) => each.stage === stage && each.word !== "unchecked")) {
      say("warning", make("b", {}, `${state.title} is ${state.word}`), `: ${state.reason}`);
    }
  }

  // A page of `egopipe show` lists the results that it was made from.
  function addChanges() {
    for (const [source, stages] of Object.entries(shows)) {
      const folder = folders.get(source);
      if (Object.entries(stages).some(([stage, digest]) => folder?.digests[stage] !== digest)) {
        const what = folder?.heading === "datasets" ? "episodes or the split" : "model";
        say("warning outdated", make("b", {}, "This page is outdated"), `: the ${what} of ${folder?.name ?? source} changed since. Run `, make("code", {}, "egopipe show"), " again.");
      } else {
        Object.keys(stages).forEach((stage) => addStates(folder, stage));
      }
    }
  }

  function addRelated() {
    const all = [...folders.values()];
    const sources = new Set([...here.sources, ...Object.keys(shows)].filter((each) => each !== here.path && folders.has(each)));
    const users = all.filter((folder) => folder.heading && folder.sources.includes(here.path));
    const groups = {
      "Made from": [...sources].map((each) => toFolder(folders.get(each))),
      "Used by": users.map((folder) => toFolder(folder)),
      "In this folder": all.filter((folder) => folder.parent === here.path && here.heading !== "sweeps").map((folder) => toFolder(folder)),
      Predictions: here.heading === "runs" ? here.views.map((view) => link(escaped(`${here.path}/${view}`), view.slice(5, -5))) : [],
    };
    const related = make("div", { id: "related" });
    for (const [title, links] of Object.entries(groups).slice(0, page ? undefined : 1).filter(([, each]) => each.length)) {
      const list = links.flatMap((each) => [", ", each]).slice(1);
      related.append(links.length > 12 ? make("details", {}, make("summary", {}, `${title}: ${links.length}`), ...list) : make("span", {}, `${title} `, ...list), " ");
    }
    element("news").append(related);
  }

  // An episode has a page only once `egopipe show` has written it, or while that command serves it.
  function linkEpisodes() {
    const served = (window.egopipeServes ?? []).find((each) => each.dataset === here.path || path.startsWith(`${each.folder}/`));
    const folder = served?.folder ?? (page ? `${here.path}/show` : path.slice(0, path.lastIndexOf("/")));
    const written = new Set(here.views.map((view) => `${here.path}/${view}`));
    for (const anchor of document.querySelectorAll("a[data-episode]")) {
      const target = `${folder}/${anchor.dataset.episode}`;
      if (served || written.has(target)) anchor.href = new URL(escaped(target), root);
    }
    if (served) element("serve-hint")?.remove();
  }

  addTrail(here);
  addTabs();
  if (frame && page) {
    frame.src = new URL(escaped(path), root);
    document.title = `${page.title} of ${here.name} · egopipe`;
  }
  if (kept && (!page || here.fingerprints[page.stage] !== kept[2])) {
    say("warning outdated", make("b", {}, "This is an earlier result"), ", from the history. The links above lead to the present ones.");
  } else {
    if (page && page === here.pages[0]) addVerdicts();
    if (page) addStates(here, page.stage);
    addChanges();
    linkEpisodes();
  }
  addRelated();
})();
