import { byId, count, element, showProblem } from "./dom.js";
import { example } from "./examples.js";
import { Pane } from "./pane.js";
import { ask, forChosenModel } from "./server.js";
import { drawFingerprint, drawWorkers } from "./status.js";
import { imageAt, sharedPrefix } from "./tokens.js";

const TABS = ["inspect", "compare", "fingerprint", "workers"];
const WORKERS_EVERY_MS = 2000;

const panes = [new Pane("Request", drawPrompts), new Pane("Second request", drawPrompts)];
let isRouter = false;
let shownWorkers = "";

function tab() {
  const name = location.hash.slice(1);
  return TABS.includes(name) && (name !== "workers" || isRouter) ? name : "inspect";
}

function verdict(a, b, shared) {
  const total = b.token_ids.length;
  const meter = element("progress");
  meter.max = Math.max(total, 1);
  meter.value = shared;
  let head = `The shared prefix ends after ${count(shared)} tokens.`;
  let rest = `The other ${count(total - shared)} of the second prompt cannot come from the cache.`;
  if (a.model !== b.model) {
    head = "The requests are for different models.";
    rest = "They share no cache, whatever their tokens are.";
  } else if (a.cache_salt !== b.cache_salt) {
    head = "The requests have different cache salts.";
    rest = "They share no cache, whatever their tokens are.";
  } else if (shared === total && shared === a.token_ids.length) {
    head = "The prompts are the same.";
    rest = `All ${count(total)} tokens are shared.`;
  } else if (shared === a.token_ids.length) {
    head = "The second prompt continues the first.";
    rest = `It shares ${count(shared)} tokens and adds ${count(total - shared)}.`;
  } else if (shared === total) {
    head = "The first prompt continues the second.";
    rest = `All ${count(total)} tokens of the second are shared.`;
  } else if (imageAt(a, shared) && imageAt(b, shared)) {
    head = `The shared prefix ends after ${count(shared)} tokens, where the images differ.`;
  }
  return [element("p", "", element("strong", "", head), " ", rest), meter];
}

function drawPrompts() {
  const [a, b] = panes.map((pane) => pane.prompt);
  const comparing = tab() === "compare" && a && b;
  let shared = Infinity;
  if (comparing) {
    const oneCache = a.model === b.model && a.cache_salt === b.cache_salt;
    shared = oneCache ? sharedPrefix(a, b) : 0;
  }
  byId("verdict").replaceChildren(...(comparing ? verdict(a, b, shared) : []));
  for (const pane of panes) pane.draw(byId("view").value, shared);
}

function renderPanes() {
  panes.forEach((pane, side) => {
    if (!pane.edited) pane.editor.value = example(byId("route").value, side);
    pane.render();
  });
}

async function reportingProblems(work) {
  try {
    await work();
    showProblem(byId("problem"), "");
  } catch (error) {
    showProblem(byId("problem"), error.message);
  }
}

async function refreshWorkers() {
  if (tab() !== "workers" || document.hidden) return;
  await reportingProblems(async () => {
    const fleet = await ask("workers");
    // Drawing again would drop a selection that someone is about to copy.
    if (JSON.stringify(fleet) !== shownWorkers) drawWorkers(byId("workers-view"), fleet);
    shownWorkers = JSON.stringify(fleet);
  });
}

function showTab() {
  const name = tab();
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  }
  // Someone who has pasted a request wants to vary that one, not the example.
  if (name === "compare" && panes[0].edited && !panes[1].edited) {
    panes[1].editor.value = panes[0].editor.value;
    panes[1].edited = true;
    panes[1].render();
  }
  byId("prompts").hidden = name !== "inspect" && name !== "compare";
  byId("prompts").className = name;
  byId("fingerprint-view").hidden = name !== "fingerprint";
  byId("workers-view").hidden = name !== "workers";
  drawPrompts();
  refreshWorkers();
}

async function connect() {
  renderPanes();
  await reportingProblems(async () => {
    const info = await ask(forChosenModel("server_info"));
    const picker = byId("model");
    if (!picker.length) picker.append(...info.models.map(({ model }) => new Option(model, model)));
    picker.hidden = picker.length < 2;
    if (info.model !== picker.value) return; // Another was chosen meanwhile.
    isRouter = info.role === "router";
    byId("workers-link").hidden = !isRouter;
    byId("identity").replaceChildren(picker.hidden ? info.model : "", element("span", "badge", info.role));
    drawFingerprint(byId("fingerprint-view"), info.render_fingerprint);
  });
  showTab();
}

byId("panes").append(...panes.map((pane) => pane.root));
panes[1].root.classList.add("compare-only");
byId("route").onchange = renderPanes;
byId("view").onchange = drawPrompts;
byId("key").onchange = byId("model").onchange = connect;
addEventListener("hashchange", showTab);
setInterval(refreshWorkers, WORKERS_EVERY_MS);
connect();
