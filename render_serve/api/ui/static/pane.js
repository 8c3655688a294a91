import { byId, count, element, short, showProblem } from "./dom.js";
import { foldImages, unfold } from "./folding.js";
import { ask, forChosenModel } from "./server.js";
import { drawTokens, imageAt, kindOf } from "./tokens.js";

const TYPING_PAUSE_MS = 200;
const HINT = "Point at a token to see its ID.";

// One request and its prompt. `changed` is called whenever `prompt` is replaced.
export class Pane {
  prompt = null;
  edited = false;
  #pending = null;
  #timer = null;

  constructor(title, changed) {
    this.root = byId("pane").content.firstElementChild.cloneNode(true);
    this.changed = changed;
    this.editor = this.#part("textarea");
    this.editor.ariaLabel = this.#part("h2").textContent = title;
    foldImages(this.editor);
    this.editor.oninput = () => {
      this.edited = true;
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.render(), TYPING_PAUSE_MS);
    };
    this.#part(".prompt").onpointerover = (event) => this.#describe(event.target.closest(".token"));
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }

  // The text goes as it was typed: parsing it here would reorder keys and round numbers.
  async render() {
    this.#pending?.abort();
    const { signal } = (this.#pending = new AbortController());
    let prompt = null;
    let problem = "";
    try {
      prompt = await ask(forChosenModel(`inspect/${byId("route").value}`), unfold(this.editor.value), signal);
    } catch (error) {
      problem = error.message;
    }
    if (signal.aborted) return;
    this.prompt = prompt;
    showProblem(this.#part(".problem"), problem);
    this.changed();
  }

  draw(view, shared) {
    const { prompt } = this;
    const target = this.#part(".prompt");
    const warning = ({ code, message }) => element("li", "", element("code", "", code), message);
    this.#part(".warnings").replaceChildren(...(prompt?.warnings ?? []).map(warning));
    this.#part(".stats").textContent = prompt ? summary(prompt) : "";
    this.#part(".detail").textContent = prompt ? HINT : "";
    target.className = `prompt ${view}`;
    if (!prompt) target.replaceChildren();
    else if (view === "text") target.textContent = prompt.text ?? prompt.pieces.join("");
    else if (view === "ids") target.textContent = `[${prompt.token_ids.join(", ")}]`;
    else drawTokens(target, prompt, shared);
  }

  #describe(box) {
    if (box) this.#part(".detail").textContent = factsAt(this.prompt, +box.dataset.position).join(" · ");
  }
}

function factsAt(prompt, position) {
  const image = imageAt(prompt, position);
  if (image) return [`Tokens ${position} to ${image.end - 1}`, image.param, `SHA-256 ${image.hash}`];
  const piece = prompt.pieces[position];
  const text = piece ? JSON.stringify(piece) : "more bytes of the character before it";
  return [`Token ${position}`, `ID ${prompt.token_ids[position]}`, kindOf(prompt, position), text];
}

function summary({ model, token_ids: ids, images, max_model_len: limit, fingerprint, date }) {
  const length = limit ? `${count(ids.length)} of ${count(limit)}` : count(ids.length);
  const digest = fingerprint ? `fingerprint ${short(fingerprint)}` : "no fingerprint";
  const named = byId("model").hidden ? [] : [model];
  const seen = images.reduce((sum, { start, end }) => sum + end - start, 0);
  const share = seen ? `, ${count(seen)} in ${count(images.length)} image${images.length > 1 ? "s" : ""}` : "";
  return [...named, `${length} tokens${share}`, date, digest].join(" · ");
}
