import { keepContact } from "./contact.js";
import { badge, byId } from "./dom.js";
import { example } from "./examples.js";
import { drawFingerprint } from "./fingerprint.js";
import { hasSeveralModels } from "./models.js";
import { Pane } from "./pane.js";
import { compare } from "./verdict.js";
import { drawWorkers } from "./workers.js";

const TABS = ["inspect", "compare", "fingerprint", "workers"];

const panes = [new Pane("Request", drawPrompts), new Pane("Second request", drawPrompts)];
let shownServer = "";
let shownModel = "";

function tab() {
  const name = location.hash.slice(1);
  return TABS.includes(name) && (name !== "workers" || !byId("workers-link").hidden) ? name : "inspect";
}

function drawPrompts() {
  if (byId("prompts").hidden) return; // A hidden view cannot be scrolled to its mark.
  const [a, b] = panes.map((pane) => pane.prompt);
  const isComparing = tab() === "compare";
  const { lines = ["Both requests need a prompt."], partings = [] } = isComparing && a && b ? compare(a, b) : {};
  const colouring = (byId("prompts").dataset.colouring = byId("colouring").value);
  byId("verdict").replaceChildren(...lines);
  panes.slice(0, isComparing ? 2 : 1).forEach((pane, side) => pane.draw(byId("view").value, colouring, partings[side]));
  byId("find").hidden = !isComparing || !byId("panes").querySelector(".parting");
}

function renderPanes() {
  panes.forEach((pane, side) => {
    if (!pane.edited) pane.editor.value = example(byId("route").value, side);
    pane.render();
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
}

// All that a prompt or a refusal depends on, and nothing that changes with traffic.
function essence({ models, info, fleet }) {
  const served = models.map(({ id, max_model_len: context }) => [id, context]);
  const workers = fleet?.workers.map(({ sent, max_model_len: context }) => JSON.stringify([sent, context]));
  const today = new Date().toISOString().slice(0, 10);
  return JSON.stringify([served, info.role, info.version, info.models, [...new Set(workers)].sort(), today]);
}

function showServer(state, wasLost) {
  const { info, fleet } = state;
  const isNew = essence(state) !== shownServer;
  shownServer = essence(state);
  if (fleet) drawWorkers(byId("workers-view"), fleet);
  if (isNew || info.model !== shownModel) drawFingerprint(byId("fingerprint-view"), info.render_fingerprint);
  shownModel = info.model;
  if (isNew) {
    byId("workers-link").hidden = !fleet;
    byId("identity").replaceChildren(hasSeveralModels() ? "" : info.model, badge(info.role));
    showTab();
    renderPanes();
  }
  // A render that is under way may be what kept the server from answering.
  for (const pane of panes) if ((wasLost || pane.mayRetry) && !pane.isWaiting) pane.render(true);
}

function findParting() {
  const marks = [...byId("panes").querySelectorAll(".parting")];
  for (const mark of marks) mark.scrollIntoView({ block: "center" });
  marks.at(-1).closest(".prompt").focus({ preventScroll: true });
}

byId("panes").append(...panes.map((pane) => pane.root));
panes[1].root.classList.add("compare-only");
const checkServer = keepContact(showServer);
byId("route").onchange = renderPanes;
byId("view").onchange = byId("colouring").onchange = drawPrompts;
byId("find").onclick = findParting;
byId("model").onchange = () => {
  renderPanes();
  checkServer();
};
addEventListener("hashchange", showTab);
