import { count } from "./dom.js";

// An editor that holds megabytes takes seconds over each key, so a label stands for an image's data.
const LONG = 1000;
// In a data URL, or bare as Anthropic has it, with any escapes of JSON.
const DATA = /(?:(?<=base64,)|(?<=["']|^)(?=iVBORw0KGg|\\?\/9j|R0lGOD|UklGR))[\w+/=\\%-]+/g;
const LABEL = /⟨image data \d+: [\d,]+ kB⟩/g;

// For the page's life, since a label can come back by undoing or from the other editor.
const labels = new Map();
const folded = new Map();

function label(data) {
  if (data.length < LONG) return data;
  if (!labels.has(data)) {
    const size = count(Math.round((data.length * 3) / 4000));
    labels.set(data, `⟨image data ${labels.size + 1}: ${size} kB⟩`);
    folded.set(labels.get(data), data);
  }
  return labels.get(data);
}

export const unfold = (text) => text.replace(LABEL, (found) => folded.get(found) ?? found);

// Folds what comes into `editor`, and unfolds what is copied from it.
export function foldImages(editor) {
  const replaceSelection = (text) => {
    editor.setRangeText(text, editor.selectionStart, editor.selectionEnd, "end");
    editor.dispatchEvent(new Event("input"));
  };
  editor.onpaste = (event) => {
    const text = event.clipboardData.getData("text/plain");
    const shown = text.replace(DATA, label);
    if (shown === text) return;
    event.preventDefault(); // Before the browser lays it out.
    replaceSelection(shown);
  };
  editor.oncopy = editor.oncut = (event) => {
    const shown = editor.value.slice(editor.selectionStart, editor.selectionEnd);
    const text = unfold(shown);
    if (shown === text) return;
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
    if (event.type === "cut") replaceSelection("");
  };
  editor.addEventListener("input", () => {
    const shown = editor.value.replace(DATA, label);
    if (shown !== editor.value) editor.value = shown;
  });
}
