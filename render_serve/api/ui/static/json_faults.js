// What people paste in place of JSON. Each pattern is looked for outside strings.
const FAULTS = [
  [/,(?=\s*[}\]])/, "a trailing comma, which JSON does not allow"],
  [/\b(?:True|False|None)\b/, "Python's True, False or None: JSON has true, false and null, as json.dumps writes"],
  [/\b(?:NaN|Infinity)\b/, "NaN or Infinity, which JSON has no number for"],
  [/'/, "a single quote, as Python prints: JSON needs double quotes, as json.dumps writes"],
  [/[“”„‘’]/, 'a curly quote, as word processors write: JSON needs the straight "'],
  [/\/[/*]|#/, "a comment, which JSON does not allow"],
  [/```/, "a Markdown fence: paste only what is inside it"],
  [/[\u00a0\u2000-\u200f\u202f\u2060\u3000\ufeff]/, "an invisible character, such as a no-break space"],
  [/(?<=[{,]\s*)[A-Za-z_]\w*(?=\s*:)/, "a key without quotes"],
  [/(?<=\}\s*)\{/, "a second object with no comma before it: paste one request at a time"],
  [/\.\.\.|…/, "an ellipsis, so something was left out"],
];
const STRING = /"[^"\\]*(?:\\[^][^"\\]*)*("?)/;
const SCANNER = new RegExp([STRING, ...FAULTS.map(([pattern]) => pattern)].map(({ source }) => `(${source})`).join("|"), "g");

function place(text, index) {
  const lines = text.slice(0, index).split("\n");
  return `Line ${lines.length}, column ${lines.at(-1).length + 1} of the body`;
}

// Names the first thing that keeps `text` from being JSON, if it is a usual one. Nothing is
// repaired, since the route would refuse the body as it is.
export function jsonFault(text) {
  text = text.replace(/^\ufeff/, ""); // The server takes a BOM.
  for (const { 1: string, 2: closing, index, ...found } of text.matchAll(SCANNER)) {
    let fault = FAULTS.find((_, at) => found[at + 3] !== undefined)?.[1];
    if (string && !closing) fault = "a string that is never closed";
    else if (string && /[\n\t]/.test(string)) fault = "a string with a line break or tab in it: JSON needs \\n or \\t";
    if (fault) return `${place(text, index)} has ${fault}.`;
  }
  return "";
}
