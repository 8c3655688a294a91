export class Locked extends Error {}
export class NoContact extends Error {}

// The server answered with an error. `reply` is its body.
export class Refused extends Error {
  constructor(reply) {
    super(reply.error.message);
    this.reply = reply;
  }
}

let key = ""; // It is never stored.

export function useKey(text) {
  key = text.trim();
}

// Paths are relative, so that the page works behind a proxy's prefix.
export async function ask(path, { body, signal, seconds }) {
  if (/[^ -~]/.test(key)) throw new Locked("The API key must be plain ASCII.");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const method = body === undefined ? "GET" : "POST";
  if (method === "GET") headers["x-render-poll"] = "1"; // Keeps it out of the access log.
  const late = AbortSignal.timeout(seconds * 1000);
  let response, text;
  try {
    signal = AbortSignal.any(signal ? [signal, late] : [late]);
    response = await fetch(`../${path}`, { method, headers, body, signal, cache: "no-store" });
    text = await response.text();
  } catch {
    throw new NoContact(late.aborted ? `It did not answer in ${seconds} seconds.` : "It cannot be reached.");
  }
  if (response.status === 401) throw new Locked(key ? "The API key is wrong." : "Enter this server's API key.");
  const reply = parsed(text);
  if (response.ok && reply) return reply;
  if (!reply?.error) throw new NoContact(`Something in front of it answered ${response.status}.`);
  throw new Refused(reply);
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
