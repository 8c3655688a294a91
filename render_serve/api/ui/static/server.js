import { byId } from "./dom.js";

// The server takes this for a request that names no model.
export function forChosenModel(path) {
  const { hidden, value } = byId("model");
  return hidden ? path : `${path}?model=${encodeURIComponent(value)}`;
}

// Paths are relative, so that the page works behind a proxy's prefix. The key is never stored.
export async function ask(path, body, signal) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("The API key must be plain ASCII.");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const method = body === undefined ? "GET" : "POST";
  const response = await fetch(`../${path}`, { method, headers, body, signal }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.status === 401) {
    byId("key").hidden = false;
    throw new Error(key ? "The API key is wrong." : "Enter this server's API key at the top.");
  }
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
}
