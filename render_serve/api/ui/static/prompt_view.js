import { say } from "./dom.js";
import { Marks } from "./marks.js";
import { drawIds, drawText } from "./text.js";
import { drawTokens, imageAt, kindOf } from "./tokens.js";

const HINT = "Point at a token, or use ← and → here, to see its ID and its message.";
const DECODED = "This is the text of the tokens. The tokenizer changed or added to what the template wrote.";
const STEPS = { ArrowLeft: -1, ArrowRight: 1 };

// Shows a prompt in `target`, and the facts of one token in `detail`.
export class PromptView {
  #marks = null;
  #drawn = [];

  constructor(target, detail) {
    this.target = target;
    this.detail = detail;
    target.onpointerover = (event) => this.#describe(event.target.closest(".token"));
    target.onkeydown = (event) => this.#step(event);
  }

  draw(prompt, view, colouring, parting) {
    const inputs = [prompt, view, colouring, parting?.at, parting?.path];
    if (inputs.every((input, at) => input === this.#drawn[at])) return; // Keeps the reader's place.
    this.#drawn = inputs;
    const { target } = this;
    const marks = (this.#marks = prompt && new Marks(prompt, colouring, parting));
    let hint = "";
    target.className = `prompt ${view}`;
    if (!prompt) target.replaceChildren();
    else if (view === "text") hint = drawText(target, prompt, marks) ? "" : DECODED;
    else if (view === "ids") drawIds(target, prompt, marks);
    else {
      drawTokens(target, prompt, marks);
      hint = HINT;
    }
    say(this.detail, hint);
    const mark = target.querySelector(".parting");
    if (mark) target.scrollTop = mark.offsetTop - target.clientHeight / 2;
  }

  #step(event) {
    const boxes = [...this.target.querySelectorAll(".token")];
    if (!(event.key in STEPS) || event.altKey || !boxes.length) return;
    event.preventDefault();
    const current = this.target.querySelector(".current");
    const first = this.target.querySelector(".parting") ?? boxes[0];
    const box = current ? (boxes[boxes.indexOf(current) + STEPS[event.key]] ?? current) : first;
    current?.classList.remove("current");
    box.classList.add("current");
    box.scrollIntoView({ block: "nearest" });
    this.#describe(box);
  }

  #describe(box) {
    if (box) say(this.detail, factsAt(this.#marks, +box.dataset.position).filter(Boolean).join(" · "));
  }
}

function factsAt(marks, position) {
  const { prompt, colouring } = marks;
  const image = imageAt(prompt, position);
  if (image) return [`Tokens ${position} to ${image.end - 1}`, image.param, `SHA-256 ${image.hash}`];
  const piece = prompt.pieces[position];
  const text = piece ? JSON.stringify(piece) : "more bytes of the character before it";
  const mask = colouring === "mask" && `mask ${prompt.assistant_tokens_mask[position]}`;
  const id = `ID ${prompt.token_ids[position]}`;
  return [`Token ${position}`, id, kindOf(prompt, position), text, marks.spanAt(position)?.path, mask];
}
