import { count, element, short } from "./dom.js";

// A browser takes seconds to lay out 100,000 boxes, so a long prompt is shown a stretch at a time.
const STRETCH = 3000;
const LEAD = 200;
const GLYPHS = { "\n": "↵", "\t": "→", "\r": "␍" };

function visible(piece) {
  const name = (c) => GLYPHS[c] ?? `\\u{${c.codePointAt(0).toString(16)}}`;
  return piece.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, name);
}

export const imageAt = (prompt, position) => prompt.images.find(({ start }) => start === position);

export function kindOf(prompt, position) {
  return prompt.kinds[prompt.token_ids[position]] ?? "text";
}

// Where each box starts, and then where the last one ends. An image is one box.
function edgesOf({ token_ids: ids, images }) {
  const ends = new Map(images.map(({ start, end }) => [start, end]));
  const edges = [];
  for (let at = 0; at < ids.length; at = ends.get(at) ?? at + 1) edges.push(at);
  return [...edges, ids.length];
}

function imageBox({ start, end, width, height, hash }) {
  const facts = ` · ${count(end - start)} tokens · ${width}×${height} · ${short(hash)}`;
  return element("span", "token image", element("strong", "", "image"), facts);
}

function tokenBox(prompt, position) {
  const box = element("span", `token ${kindOf(prompt, position)}`, visible(prompt.pieces[position]));
  box.dataset.id = prompt.token_ids[position];
  box.classList.toggle("odd", position % 2 === 1);
  return box;
}

function boxes(prompt, edges, marks) {
  const fragment = document.createDocumentFragment();
  edges.slice(0, -1).forEach((position, i) => {
    const image = imageAt(prompt, position);
    const box = image ? imageBox(image) : tokenBox(prompt, position);
    box.dataset.position = position;
    const marked = position < marks.parting && marks.parting < edges[i + 1] ? marks.parting : position;
    box.className += ` ${marks.at(marked)}`;
    fragment.append(...marks.labelsAt(marked), box);
    if (!image) for (const _ of prompt.pieces[position].matchAll(/\n/g)) fragment.append(element("br"));
  });
  return fragment;
}

export function drawTokens(target, prompt, marks) {
  const edges = edgesOf(prompt);
  const total = edges.length - 1;
  const between = (from, to) => boxes(prompt, edges.slice(from, to + 1), marks);
  const parts = Number.isFinite(marks.parting) ? edges.findLastIndex((edge) => edge <= marks.parting) : 0;
  let start = parts > STRETCH - LEAD ? parts - LEAD : 0;
  let end = Math.min(total, start + STRETCH);
  const earlier = element("button", "more");
  const later = element("button", "more");
  const label = () => {
    earlier.textContent = `Show more: ${count(edges[start])} earlier tokens`;
    later.textContent = `Show more: ${count(edges[total] - edges[end])} later tokens`;
    earlier.hidden = start === 0;
    later.hidden = end === total;
  };
  earlier.onclick = () => {
    const from = Math.max(0, start - STRETCH);
    earlier.after(between(from, start));
    start = from;
    label();
  };
  later.onclick = () => {
    const to = Math.min(total, end + STRETCH);
    later.before(between(end, to));
    end = to;
    label();
  };
  label();
  target.replaceChildren(earlier, between(start, end), later);
}
