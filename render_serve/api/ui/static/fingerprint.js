import { badge, card, code, element, facts, short } from "./dom.js";

const shortened = (entries) => Object.fromEntries(Object.entries(entries).map(([name, value]) => [name, short(value)]));

function part([name, { hash, facts: entries }]) {
  const size = Object.keys(entries).length;
  let shown = size ? facts(shortened(entries)) : element("p", "", "none");
  if (name === "behaviour") shown = element("details", "", element("summary", "", `${size} probes`), shown);
  return element("div", "part", element("h3", "", name, " ", code(short(hash))), shown);
}

export function drawFingerprint(target, { digest, complete, parts, info }) {
  const state = complete ? badge("complete", "good") : badge("incomplete: matches nothing", "bad");
  target.replaceChildren(
    card("Fingerprint", [state], element("p", "", code(digest)), ...Object.entries(parts).map(part)),
    card("Outside the digest", [], facts(shortened(info))),
  );
}
