import { badge, card, count, element, facts, short, strong } from "./dom.js";

const MODES = { tokens: ["token IDs", "good"], text: ["text", "fair"], null: ["nothing", "bad"] };
const STATES = { up: "good", down: "bad" };
const WEIGHTS = {
  differs: "Its weights differ from those of most workers",
  split: "The model's workers have different weights, and no set has a majority",
};
const LAST_RESORT = "It is used only when no worker that takes token IDs can have the request.";
const NO_IDS = "No worker takes token IDs for its model now.";

const percent = (share) => (typeof share === "number" ? `${Math.round(share * 100)}%` : "n/a");
const sentence = (clause) => `${clause[0].toUpperCase()}${clause.slice(1)}.`;

// The router's gate has decided all of this. The page only words it. `withIds` has the models for
// which some worker takes token IDs.
function lead({ sent: { mode, why, exceptions }, model, detail, weights }, withIds) {
  const [name, tone] = MODES[mode];
  const head = strong(`Gets ${name}${exceptions.length ? ", with exceptions" : ""}.`);
  const lines = [element("p", `sent ${tone}`, head, " ", sentence(detail ? `${why}: ${detail}` : why))];
  if (mode === "text") lines[0].append(" ", withIds.has(model) ? LAST_RESORT : NO_IDS);
  for (const { feature, mode: own, why: cause } of exceptions) {
    lines.push(element("p", "exception", strong(`Gets ${MODES[own][0]} for ${feature}:`), ` ${cause}.`));
  }
  const still = mode ? "That does not keep requests from it." : "";
  const odd = [
    weights.verdict in WEIGHTS && `${WEIGHTS[weights.verdict]}, by ${weights.found_by}.`,
    weights.odd_adapters.length && `Other workers report other files for ${weights.odd_adapters.join(", ")}.`,
  ];
  return [...lines, ...odd.filter(Boolean).map((text) => element("p", "fair", strong(`⚠ ${text}`), ` ${still}`))];
}

function adapters(names) {
  const summary = element("summary", "", `Adapters: ${count(names.length)}`);
  return element("details", "", summary, element("p", "", names.join(", ")));
}

function findings(worker) {
  const features = Object.entries(worker.features).map(([name, passed]) =>
    badge(`${passed ? "✓" : "✗"} ${name}`, passed ? "good" : "bad"),
  );
  const isPast = worker.state !== "up" && worker.grade;
  return [
    isPast ? element("p", "summary", `When it was last inspected, its grade was ${worker.grade}.`) : null,
    features.length ? element("p", "", ...features) : null,
    ...Object.entries(worker.habits).map(([name, habit]) => element("p", "", `${name}: it ${habit}.`)),
    worker.explanation ? element("pre", "", worker.explanation) : null,
    worker.adapters.length ? adapters(worker.adapters) : null,
  ];
}

function figures(worker) {
  const entries = {
    Model: worker.model ?? "none",
    Digest: worker.digest ? short(worker.digest) : "none",
    Running: count(worker.load.requests),
    "Sent as IDs": count(worker.forwards.tokens),
    "Sent as text": count(worker.forwards.text),
    "Cached blocks": `${count(worker.cache.blocks)} (${worker.cache.source})`,
    "Hit rate": percent(worker.cache.hit_rate),
    Predicted: percent(worker.cache.predicted_hit_rate),
  };
  return facts(entries, "figures");
}

function workerCard(worker, withIds) {
  const badges = [
    worker.engine && badge(worker.engine),
    worker.role && badge(worker.role),
    badge(worker.state, STATES[worker.state] ?? "fair"),
    worker.state === "up" && worker.grade ? badge(worker.grade.replace("_", " ")) : null,
  ];
  return card(worker.url, badges, ...lead(worker, withIds), ...findings(worker), element("dl", "figures"));
}

let drawn = "";

// Figures change with each request. Drawing all again would drop a selection, and close a list.
export function drawWorkers(target, { workers, queued }) {
  const steady = JSON.stringify(workers.map(({ load, cache, forwards, ...rest }) => rest));
  if (steady !== drawn) {
    const takers = workers.filter(({ sent, role }) => sent.mode === "tokens" && role !== "prefill");
    const withIds = new Set(takers.map(({ model }) => model));
    target.replaceChildren(element("p", "summary"), ...workers.map((worker) => workerCard(worker, withIds)));
  }
  drawn = steady;
  target.querySelectorAll(".figures").forEach((old, at) => {
    const fresh = figures(workers[at]);
    if (fresh.textContent !== old.textContent) old.replaceWith(fresh);
  });
  const tally = Object.entries(MODES).map(
    ([mode, [name]]) => `${count(workers.filter(({ sent }) => String(sent.mode) === mode).length)} ${name}`,
  );
  target.firstChild.textContent = `Workers by what they get: ${tally.join(", ")}. Requests waiting: ${count(queued)}.`;
}
