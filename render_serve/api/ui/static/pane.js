import { byId, count, element, short, showProblem } from "./dom.js";
import { ask, forChosenModel } from "./server.js";
import { drawTokens, kindOf } from "./tokens.js";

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
    this.editor.oninput = () => {
      this.edited = true;
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.render(), TYPING_PAUSE_MS);
    };
    this.#part(".prompt").onpointerover = (event) => this.#describe(event.target.dataset);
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
      prompt = await ask(forChosenModel(`inspect/${byId("route").value}`), this.editor.value, signal);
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

  #describe({ position, id }) {
    if (position === undefined) return;
    const piece = this.prompt.pieces[position];
    const text = piece ? JSON.stringify(piece) : "more bytes of the character before it";
    const facts = [`Token ${position}`, `ID ${id}`, kindOf(this.prompt, position), text];
    this.#part(".detail").textContent = facts.join(" · ");
  }
}

function summary({ model, token_ids: ids, max_model_len: limit, fingerprint, date }) {
  const length = limit ? `${count(ids.length)} of ${count(limit)}` : count(ids.length);
  const digest = fingerprint ? `fingerprint ${short(fingerprint)}` : "no fingerprint";
  const named = byId("model").hidden ? [] : [model];
  return [...named, `${length} tokens`, date, digest].join(" · ");
}
