import { byId, say, strong } from "./dom.js";
import { forChosenModel, offerModels } from "./models.js";
import { Locked, ask, useKey } from "./server.js";

const EVERY_MS = 2000;
const PATIENCE = { seconds: 4 };

async function readState(signal) {
  const get = (path) => ask(path, { ...PATIENCE, signal });
  const { data: models } = await get("v1/models");
  offerModels(models); // First, since the chosen model may have gone.
  const info = await get(forChosenModel("server_info"));
  return { models, info, fleet: info.role === "router" ? await get("workers") : null };
}

// Asks the server for its state until the page is closed, and says so when it gets none.
// `heard` is given each state, and whether contact was lost before it. Returns a way to ask now.
export function keepContact(heard) {
  let pending = null;
  let timer = null;
  let heardAt = null;
  let isLost = false;

  function show(error) {
    const isLocked = error instanceof Locked;
    isLost = Boolean(error);
    document.body.classList.toggle("lost", isLost);
    document.body.classList.toggle("locked", isLocked);
    byId("unlock").hidden = !isLocked;
    if (isLocked) byId("key").focus();
    const since = heardAt ? ` What is shown is from ${heardAt.toLocaleTimeString()}.` : "";
    if (!error || isLocked) say(byId("problem"), error?.message);
    else say(byId("problem"), strong("Lost contact with the server."), ` ${error.message}${since} Trying again.`);
  }

  async function check() {
    clearTimeout(timer);
    pending?.abort();
    const { signal } = (pending = new AbortController());
    const state = await readState(signal).catch((error) => error);
    if (signal.aborted) return;
    // The server logs each wrong key, and a hidden page has no reader.
    if (!(state instanceof Locked || document.hidden)) timer = setTimeout(check, EVERY_MS);
    if (state instanceof Error) return show(state);
    const wasLost = isLost;
    heardAt = new Date();
    show(null);
    heard(state, wasLost);
  }

  byId("unlock").onsubmit = (event) => {
    event.preventDefault();
    useKey(byId("key").value);
    byId("key").value = ""; // Nobody can correct a key that they cannot see.
    check();
  };
  document.addEventListener("visibilitychange", () => {
    if (!document.hidden && byId("unlock").hidden) check();
  });
  check();
  return check;
}
