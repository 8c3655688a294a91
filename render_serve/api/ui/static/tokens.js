import { count, element } from "./dom.js";

// A browser takes seconds to lay out 100,000 boxes, so a long prompt is shown a stretch at a time.
const STRETCH = 3000;
const LEAD = 200;
const GLYPHS = { "\n": "↵", "\t": "→", "\r": "␍" };

function visible(piece) {
  const name = (c) => GLYPHS[c] ?? `\\u{${c.codePointAt(0).toString(16)}}`;
  return piece.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, name);
}

export function sharedPrefix(a, b) {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length += 1;
  return length;
}

export function kindOf(prompt, position) {
  return prompt.kinds[prompt.token_ids[position]] ?? "text";
}

function boxes(prompt, start, end, shared) {
  const fragment = document.createDocumentFragment();
  for (let position = start; position < end; position += 1) {
    const piece = prompt.pieces[position];
    const box = element("span", `token ${kindOf(prompt, position)}`, visible(piece));
    box.dataset.id = prompt.token_ids[position];
    box.dataset.position = position;
    box.classList.toggle("odd", position % 2 === 1);
    box.classList.toggle("parting", position === shared);
    box.classList.toggle("uncached", position > shared);
    fragment.append(box);
    for (const _ of piece.matchAll(/\n/g)) fragment.append(element("br"));
  }
  return fragment;
}

// `shared` is the length of the prefix that another prompt has too, or Infinity.
export function drawTokens(target, prompt, shared) {
  const total = prompt.token_ids.length;
  const far = Number.isFinite(shared) && shared > STRETCH - LEAD;
  let start = far ? shared - LEAD : 0;
  let end = Math.min(total, start + STRETCH);
  const earlier = element("button", "more");
  const later = element("button", "more");
  const label = () => {
    earlier.textContent = `Show more: ${count(start)} earlier tokens`;
    later.textContent = `Show more: ${count(total - end)} later tokens`;
    earlier.hidden = start === 0;
    later.hidden = end === total;
  };
  earlier.onclick = () => {
    const from = Math.max(0, start - STRETCH);
    earlier.after(boxes(prompt, from, start, shared));
    start = from;
    label();
  };
  later.onclick = () => {
    const to = Math.min(total, end + STRETCH);
    later.before(boxes(prompt, end, to, shared));
    end = to;
    label();
  };
  label();
  target.replaceChildren(earlier, boxes(prompt, start, end, shared), later);
  const parting = target.querySelector(".parting");
  if (parting) target.scrollTop = parting.offsetTop - target.clientHeight / 2;
}
