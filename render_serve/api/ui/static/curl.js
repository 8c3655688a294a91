// A shell's ways to quote: $'…', '…', "…", a backslash, and none. Anything else parts two words.
const PIECE = /\$'([^'\\]*(?:\\[^][^'\\]*)*)'|'([^']*)'|"([^"\\]*(?:\\[^][^"\\]*)*)"|\\([^])|([^\s'"\\$]+|\$)|(\s+)|[^]/g;
const HEREDOC = /<<-?\s*(['"]?)(\w+)\1.*\n([^]*?)\n\s*\2\s*$/;
const DATA = /^(?:-d|--data(?:-raw|-binary|-ascii)?|--json)$/;
const ESCAPES = { n: "\n", r: "\r", t: "\t" };

function unescape(text) {
  return text.replace(/\\(u[\da-f]{4}|x[\da-f]{2}|[^])/gi, (_, what) =>
    what.length > 1 ? String.fromCharCode(parseInt(what.slice(1), 16)) : (ESCAPES[what] ?? what),
  );
}

function words(command) {
  const found = [""];
  for (const [, ansi, single, double, escaped, bare, space] of command.matchAll(PIECE)) {
    if (space) {
      if (found.at(-1)) found.push("");
      continue;
    }
    const piece =
      single ??
      bare ??
      escaped?.replace("\n", "") ??
      double?.replace(/\\([$`"\\])|\\\n/g, "$1") ??
      (ansi === undefined ? null : unescape(ansi));
    if (piece === null) throw new Error("A quote in this curl command is never closed. Paste the body alone.");
    found[found.length - 1] += piece;
  }
  return found;
}

// The body and URL of a curl command, or null for any other text. Nothing else of it is used.
export function readCurl(text) {
  if (!/^\s*(?:\$ +)?curl(?:\.exe)?\s/.test(text)) return null;
  const heredoc = HEREDOC.exec(text);
  const all = words(heredoc ? text.slice(0, heredoc.index) : text).flatMap((word) =>
    word.startsWith("-d{") ? ["-d", word.slice(2)] : word,
  );
  const flag = all.findIndex((word) => DATA.test(word));
  const body = heredoc?.[3] ?? (flag < 0 ? undefined : all[flag + 1]);
  if (!body) throw new Error("This curl command has no body: it needs -d, --data or --json.");
  if (body.startsWith("@")) throw new Error("This curl command reads its body from a file. Paste that file.");
  return { body, url: all.find((word) => word !== body && word.includes("/v1/")) ?? "" };
}
