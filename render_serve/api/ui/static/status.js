import { count, element, short, table } from "./dom.js";

const GRADES = {
  matched: ["good", "Its fingerprint equals the router's, so it gets token IDs."],
  stated: ["good", "An operator stated its digest, so it gets token IDs."],
  probed: ["fair", "It gets token IDs for requests that use only features it passed."],
  compatible: ["good", "It has the same files, and differs only in its engine's habits. It gets token IDs for the features it passed."],
  unprobed: ["fair", "It could not be probed, so it gets no token IDs."],
  mismatched: ["bad", "It renders differently from the router, so it gets no token IDs."],
  other_model: ["bad", "It serves another model, so it gets nothing."],
};
const STATES = { up: "good", down: "bad" };

const badge = (text, tone = "") => element("span", `badge ${tone}`, text);
const percent = (share) => (typeof share === "number" ? `${Math.round(share * 100)}%` : "n/a");

function card(title, aside, ...body) {
  const head = element("div", "card-head", element("h2", "", title), element("p", "", ...aside));
  return element("div", "card", head, element("div", "card-body", ...body));
}

function facts(entries) {
  const pair = ([name, value]) => [element("dt", "", name), element("dd", "", short(value))];
  return element("dl", "", ...Object.entries(entries).flatMap(pair));
}

export function drawFingerprint(target, { digest, complete, parts, info }) {
  const row = ([name, part]) => {
    const size = Object.keys(part.facts).length;
    const folded = element("details", "", element("summary", "", `${size} probes`));
    folded.append(facts(part.facts));
    const shown = name === "behaviour" ? folded : size ? facts(part.facts) : "none";
    return [name, element("code", "", short(part.hash)), shown];
  };
  const state = complete ? badge("complete", "good") : badge("incomplete: matches nothing", "bad");
  target.replaceChildren(
    card(
      "Fingerprint",
      [state],
      element("p", "", element("code", "", digest)),
      table(["Part", "Hash", "Facts"], Object.entries(parts).map(row)),
    ),
    card("Outside the digest", [], facts(info)),
  );
}

function adapters(names) {
  const summary = element("summary", "", `Adapters: ${count(names.length)}`);
  return element("details", "", summary, element("p", "", names.join(", ")));
}

function workerCard(worker) {
  const [tone, meaning] = GRADES[worker.grade] ?? ["", "It has not been graded yet."];
  const features = Object.entries(worker.features ?? {}).map(([name, passed]) =>
    badge(`${passed ? "✓" : "✗"} ${name}`, passed ? "good" : "bad"),
  );
  const figures = {
    Model: worker.model ?? "none",
    Digest: worker.digest ? short(worker.digest) : "none",
    Running: count(worker.load.requests),
    "Sent as IDs": count(worker.forwards.tokens),
    "Sent as text": count(worker.forwards.text),
    "Cached blocks": `${count(worker.cache.blocks)} (${worker.cache.source})`,
    "Hit rate": percent(worker.cache.hit_rate),
    Predicted: percent(worker.cache.predicted_hit_rate),
  };
  return card(
    worker.url,
    [
      worker.engine ? badge(worker.engine) : null,
      worker.role ? badge(worker.role) : null,
      badge(worker.state, STATES[worker.state] ?? "fair"),
      worker.grade ? badge(worker.grade.replace("_", " "), tone) : null,
    ],
    element("p", "", meaning),
    worker.detail ? element("p", "problem", worker.detail) : null,
    features.length ? element("p", "", ...features) : null,
    ...Object.entries(worker.habits ?? {}).map(([name, habit]) => element("p", "", `${name}: it ${habit}.`)),
    worker.adapters?.length ? adapters(worker.adapters) : null,
    worker.explanation ? element("pre", "", worker.explanation) : null,
    table(Object.keys(figures), [Object.values(figures)]),
  );
}

export function drawWorkers(target, { workers, queued }) {
  const up = workers.filter((worker) => worker.state === "up").length;
  const summary = `${up} of ${workers.length} workers are up. Requests waiting: ${count(queued)}.`;
  target.replaceChildren(element("p", "summary", summary), ...workers.map(workerCard));
}
