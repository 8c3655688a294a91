import { element } from "./dom.js";

const HUES = 4;

// How each token of a prompt is marked, the same in every view. `colouring` is the menu's value,
// and `parting` is where another prompt leaves this one, as `{at, path}`, or null.
export class Marks {
  #owners;
  #labels = new Map();

  constructor(prompt, colouring, parting) {
    this.prompt = prompt;
    this.colouring = colouring !== "token" && prompt.mask_error ? "token" : colouring;
    this.parting = parting?.at ?? Infinity;
    this.named = parting?.path;
    this.spans = prompt.message_spans ?? [];
    this.#owners = new Int32Array(prompt.token_ids.length).fill(-1);
    this.spans.forEach(({ path, role, start, end }, at) => {
      this.#owners.fill(at, start, end);
      if (this.colouring === "message" && start < end) this.#labels.set(start, `${path} · ${role}`);
    });
  }

  spanAt(position) {
    return this.spans[this.#owners[position]];
  }

  // The token's classes.
  at(position) {
    const owner = this.#owners[position];
    const found = [];
    if (this.colouring === "message") found.push(owner < 0 ? "plain" : `hue-${owner % HUES}`);
    else if (this.colouring === "mask") found.push(this.prompt.assistant_tokens_mask[position] ? "learned" : "plain");
    else if (position > this.parting) found.push("uncached");
    if (owner >= 0 && this.spans[owner].path === this.named) found.push("named");
    if (position === this.parting) found.push("parting");
    return found.join(" ");
  }

  // What stands before the token. The style sheet writes the words, so they are never copied.
  labelsAt(position) {
    const label = (className, text) => {
      const node = element("span", className);
      node.dataset.text = text;
      return node;
    };
    const found = this.#labels.has(position) ? [label("label", this.#labels.get(position))] : [];
    if (position === this.parting) found.push(label("label break", `${this.named ?? "not shared"} ▸`));
    return found;
  }
}
