// Images of one size have the same IDs, so only their hashes tell them apart.
export function sharedPrefix(a, b) {
  let length = 0;
  while (length < a.token_ids.length && a.token_ids[length] === b.token_ids[length]) length += 1;
  const firstOwn = (one, other) =>
    one.images.find(({ start, hash }, i) => start !== other.images[i]?.start || hash !== other.images[i].hash);
  return Math.min(length, firstOwn(a, b)?.start ?? length, firstOwn(b, a)?.start ?? length);
}

function firstChange(ones, others) {
  for (let at = 0; at < Math.max(ones.length, others.length); at += 1) {
    if (ones[at]?.hash !== others[at]?.hash) return at;
  }
  return -1;
}

// The messages around a token, as indexes into the outline's: the one that holds it, the one that
// ends just before it, the next and the last. -1 stands for none. A message's last token may also
// hold what the template wrote next, so it does not count as `isInside`.
function around({ message_spans: spans = [], outline }, position) {
  const inOrder = spans.toSorted((one, other) => one.start - other.start);
  const indexOf = (span) => outline.messages.findIndex(({ path, role }) => path === span?.path && role === span.role);
  return {
    isInside: inOrder.some(({ start, end }) => start <= position && position < end - 1),
    holds: indexOf(inOrder.find(({ start, end }) => start <= position && position < end)),
    ends: indexOf(inOrder.find(({ end }) => end === position)),
    next: indexOf(inOrder.find(({ start }) => start > position)),
    last: indexOf(inOrder.findLast(({ end }) => end <= position)),
  };
}

// Why two prompts part at token `shared`. It goes by the place first, since bodies may also differ
// in ways that change no token. Returns `cause`, the `paths` in each body, and the other `settings`
// that differ, any of which may have a part in it.
export function findDifference(a, b, shared) {
  const both = [a, b];
  const [ours, theirs] = both.map(({ outline }) => outline);
  const settings = Object.keys({ ...ours.settings, ...theirs.settings }).filter(
    (key) => ours.settings[key] !== theirs.settings[key],
  );
  const item = (list, at, cause) => {
    const paths = [ours[list][at]?.path, theirs[list][at]?.path];
    return { cause: cause ?? (paths.every(Boolean) ? "changed" : "added"), paths, settings };
  };
  const setting = (key, cause) => ({ cause, paths: [key, key], settings: settings.filter((other) => other !== key) });
  const [inA, inB] = both.map((prompt) => around(prompt, shared));
  const near = (...places) => places.flatMap((place) => [inB[place], inA[place]]).filter((at) => at >= 0);
  const differs = (at) => ours.messages[at]?.hash !== theirs.messages[at]?.hash;
  const isInBoth = (at) => at < Math.min(ours.messages.length, theirs.messages.length);

  // A message that comes or goes makes all later ones differ, so the earlier of two is the cause.
  for (const place of ["holds", "ends"]) {
    const edited = near(place).filter((at) => isInBoth(at) && differs(at));
    if (edited.length) return item("messages", Math.min(...edited));
  }
  const tool = firstChange(ours.tools, theirs.tools);
  const isInMessage = inA.isInside && inB.isInside;
  if (tool >= 0 && !isInMessage) return item("tools", tool);
  const first = firstChange(ours.messages, theirs.messages);
  const hasSpans = both.every(({ message_spans: spans }) => spans?.length);
  const cut = both.flatMap(({ warnings }) => warnings).find(({ code }) => code === "truncated");
  if (cut && hasSpans && (inA.holds !== inB.holds || inA.next !== inB.next || settings.includes(cut.param))) {
    return setting(cut.param === "input" ? "truncation" : cut.param, "cut");
  }
  if (!hasSpans && first >= 0 && isInBoth(first)) return item("messages", first);

  const [nearest] = near("holds", "next", "last");
  const roleAt = (at) => [ours, theirs].map(({ messages }) => messages[at]?.role);
  const swapped = near("holds", "next").find((at) => isInBoth(at) && new Set(roleAt(at)).size > 1);
  if (swapped !== undefined) return item("messages", swapped);
  if (settings.length && !isInMessage) return setting(settings[0], "setting");
  const changed = isInMessage ? undefined : near("holds", "next", "last").find(differs);
  // The prompt that lacks a reply ends with its opening, which history should repeat.
  const isReply = changed !== undefined && !isInBoth(changed) && roleAt(changed).includes("assistant");
  if (changed !== undefined) return item("messages", changed, isReply ? "opening" : undefined);
  return nearest === undefined ? { cause: "unknown", paths: [], settings } : item("messages", nearest, "template");
}
