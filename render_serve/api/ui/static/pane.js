import { apiNote, routeAt } from "./apis.js";
import { readCurl } from "./curl.js";
import { byId, code, count, element, say, short, strong } from "./dom.js";
import { foldImages, unfold } from "./folding.js";
import { jsonFault } from "./json_faults.js";
import { forChosenModel, hasSeveralModels } from "./models.js";
import { PromptView } from "./prompt_view.js";
import { NoContact, Refused, ask } from "./server.js";

const TYPING_PAUSE_MS = 200;
const PATIENCE_S = 120;
const UNSENT = "No model gets the tokens below. They are only to show what the body holds.";

// One request and its prompt. `changed` is called whenever `prompt` is replaced.
export class Pane {
  prompt = null;
  edited = false;
  isWaiting = false;
  mayRetry = false; // Only once: it may be the body that a proxy or the server cannot take.
  #pending = null;
  #timer = null;
  #view;

  constructor(title, changed) {
    this.root = byId("pane").content.firstElementChild.cloneNode(true);
    this.changed = changed;
    this.editor = this.#part("textarea");
    this.editor.ariaLabel = this.#part("h2").textContent = title;
    this.#part(".prompt").ariaLabel = `Tokens of the ${title.toLowerCase()}`;
    this.#view = new PromptView(this.#part(".prompt"), this.#part(".detail"));
    foldImages(this.editor);
    this.editor.oninput = () => {
      this.edited = true;
      this.#outdate();
      this.#timer = setTimeout(() => this.render(), TYPING_PAUSE_MS);
    };
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }

  #outdate() {
    clearTimeout(this.#timer);
    this.#pending?.abort();
    this.isWaiting = true;
    this.root.classList.add("stale");
  }

  // The text goes as it was typed: parsing it here would reorder keys and round numbers.
  async render(isRetry = false) {
    this.#outdate();
    const { signal } = (this.#pending = new AbortController());
    let body = unfold(this.editor.value);
    let route = byId("route").value;
    let how = route === "auto" ? "body" : "menu";
    let reply = null;
    let failure = null;
    try {
      const curl = readCurl(body);
      body = curl?.body ?? body;
      if (how === "body" && curl && routeAt(curl.url)) [route, how] = [routeAt(curl.url), "url"];
      reply = await ask(forChosenModel(`inspect/${route}`), { body, signal, seconds: PATIENCE_S });
    } catch (error) {
      if (error.reply?.api) reply = error.reply;
      else failure = error;
    }
    if (signal.aborted) return;
    this.isWaiting = false;
    this.mayRetry = failure instanceof NoContact && !isRetry;
    if (failure instanceof NoContact) {
      say(this.#part(".problem"), `The server has not rendered this. ${failure.message}`);
      return;
    }
    this.prompt = reply?.token_ids ? reply : null;
    this.root.classList.remove("stale");
    say(this.#part(".api"), reply && apiNote(reply, how));
    say(this.#part(".problem"), ...(failure ? explained(failure, body) : refusal(reply)));
    say(this.#part(".unsent"), this.prompt?.error ? UNSENT : asText(reply));
    this.changed();
  }

  draw(view, colouring, parting) {
    const { prompt } = this;
    const warning = ({ code: name, message }) => element("li", "", code(name), message);
    const warnings = [...(prompt?.warnings ?? []), ...((colouring === "mask" && prompt?.mask_warnings) || [])];
    this.#part(".warnings").replaceChildren(...warnings.map(warning));
    this.#part(".stats").textContent = prompt ? summary(prompt, colouring) : "";
    const lacksSpans = colouring !== "token" && prompt?.mask_error;
    say(this.#part(".uncoloured"), lacksSpans ? `These tokens cannot be coloured so: ${prompt.mask_error}` : "");
    this.#view.draw(prompt, view, colouring, parting);
  }
}

function explained(failure, body) {
  const fault = failure instanceof Refused && failure.message.includes("not valid JSON") && jsonFault(body);
  return fault ? [strong(fault), " The server says: ", failure.message] : [failure.message];
}

function refusal({ route, error }) {
  return error ? [strong(`POST ${route} refuses this request: `), element("span", "refusal", error.message)] : [];
}

function asText(reply) {
  return reply?.as_text ? `The router would send the body as text, not these tokens: ${reply.as_text}.` : "";
}

function summary(prompt, colouring) {
  const { model, token_ids: ids, images, max_model_len: limit, fingerprint, date, kept_tokens: kept } = prompt;
  const length = limit ? `${count(ids.length)} of ${count(limit)}` : count(ids.length);
  const seen = images.reduce((sum, { start, end }) => sum + end - start, 0);
  const share = seen ? `, ${count(seen)} in ${count(images.length)} image${images.length > 1 ? "s" : ""}` : "";
  const mask = colouring === "mask" && prompt.assistant_tokens_mask;
  return [
    hasSeveralModels() && model,
    `${length} tokens${share}`,
    kept && `${count(kept)} kept as sampled`,
    mask && `${count(mask.filter(Boolean).length)} with mask 1`,
    date,
    fingerprint ? `fingerprint ${short(fingerprint)}` : "no fingerprint",
  ]
    .filter(Boolean)
    .join(" · ");
}
