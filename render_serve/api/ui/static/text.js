import { element } from "./dom.js";

// Draws `pieces`, one for each token, as text: a node for each run of tokens with the same marks.
function drawRuns(target, pieces, marks) {
  const fragment = document.createDocumentFragment();
  let start = 0;
  let classes = "";
  const endRun = (end) => {
    if (end > start) fragment.append(element("span", `run ${classes}`, pieces.slice(start, end).join("")));
    start = end;
  };
  for (let at = 0; at < pieces.length; at += 1) {
    const labels = marks.labelsAt(at);
    const own = marks.at(at);
    if (own === classes && !labels.length) continue;
    endRun(at);
    classes = own;
    fragment.append(...labels);
  }
  endRun(pieces.length);
  target.replaceChildren(fragment);
}

// Returns whether the text is the template's own. Marks need the tokens' text, which lacks what
// the tokenizer normalised and has what it added.
export function drawText(target, { text, pieces }, marks) {
  const isExact = text === null || pieces.join("") === text;
  if (!isExact && marks.colouring === "token" && marks.parting >= pieces.length) {
    target.textContent = text;
    return true;
  }
  // The first token of a split character has all its text, which belongs to a mark on a later one.
  const shown = [...pieces];
  if (shown[marks.parting] === "") {
    const first = shown.findLastIndex((piece, at) => piece && at < marks.parting);
    if (first >= 0) [shown[first], shown[marks.parting]] = ["", shown[first]];
  }
  drawRuns(target, shown, marks);
  return isExact;
}

export function drawIds(target, { token_ids: ids }, marks) {
  drawRuns(target, ids.map((id, at) => (at < ids.length - 1 ? `${id}, ` : `${id}`)), marks);
  target.prepend("[");
  target.append("]");
}
