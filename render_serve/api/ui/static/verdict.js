import { findDifference, sharedPrefix } from "./difference.js";
import { code, count, element, strong } from "./dom.js";
import { imageAt } from "./tokens.js";

const NO_CACHE = "They share no cache, whatever their tokens are.";

function culprit({ cause, paths: [first, second], settings }) {
  const name = code(second ?? first);
  const was = first && second && first !== second ? [" (", code(first), " in the first request)"] : [];
  const sentence = {
    changed: [name, ...was, " differs."],
    added: [name, ` is only in the ${second ? "second" : "first"} request.`],
    setting: ["The setting ", name, " differs."],
    cut: [name, " cuts the prompts at different places."],
    opening: ["The template opens ", name, " otherwise than the generation prompt did."],
    template: ["The template rewrites ", name, ...was, ", which is the same in both requests."],
    unknown: ["The template wrote other tokens for the same messages."],
  }[cause];
  const others = settings.flatMap((key, at) => [at ? ", " : " They also differ in ", code(key)]);
  return element("p", "culprit", strong(...sentence), ...others, settings.length ? "." : null);
}

// What two prompts share: the `lines` that say so, and for each prompt the `parting` to mark.
export function compare(a, b) {
  const apart = a.model !== b.model ? "are for different models" : a.cache_salt !== b.cache_salt && "have different cache salts";
  const shared = apart ? 0 : sharedPrefix(a, b);
  const total = b.token_ids.length;
  let head = `The shared prefix ends after ${count(shared)} tokens.`;
  let rest = `The other ${count(total - shared)} of the second prompt cannot come from the cache.`;
  let difference = null;
  if (apart) {
    [head, rest] = [`The requests ${apart}.`, NO_CACHE];
  } else if (shared === total && shared === a.token_ids.length) {
    [head, rest] = ["The prompts are the same.", `All ${count(total)} tokens are shared.`];
  } else if (shared === a.token_ids.length) {
    head = "The second prompt continues the first.";
    rest = `It shares ${count(shared)} tokens and adds ${count(total - shared)}.`;
  } else if (shared === total) {
    [head, rest] = ["The first prompt continues the second.", `All ${count(total)} tokens of the second are shared.`];
  } else {
    difference = findDifference(a, b, shared);
    if (imageAt(a, shared) && imageAt(b, shared)) head = head.replace(/\.$/, ", where the images differ.");
  }
  const meter = Object.assign(element("progress"), { max: Math.max(total, 1), value: shared });
  meter.ariaLabel = "The part of the second prompt that is shared";
  const lines = difference ? [culprit(difference), element("p", "", `${head} ${rest}`)] : [element("p", "", strong(head), " ", rest)];
  const partings = [0, 1].map((side) => ({ at: shared, path: difference?.paths[side] }));
  return { lines: [...lines, meter], partings };
}
