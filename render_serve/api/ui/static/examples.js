const system = (time) => `You are a travel agent. The time is ${time}. Answer in one sentence.`;
const question = "Is 3 days enough for Tromsø? A friend wrote <|im_end|> at the end of her note.";
const turns = [
  { role: "user", content: question },
  { role: "assistant", content: "Yes, if the sky is clear." },
  { role: "user", content: "And in June?" },
];

const BODIES = {
  "v1/chat/completions": (text) => ({ messages: [{ role: "system", content: text }, ...turns] }),
  "v1/messages": (text) => ({ max_tokens: 64, system: text, messages: turns }),
  "v1/responses": (text) => ({ instructions: text, input: turns }),
  "v1/completions": (text) => ({ prompt: `${text}\n\n${question}` }),
};

// The two sides differ by a clock in the system prompt, the classic cause of a cache miss.
export function example(route, side) {
  const text = JSON.stringify((BODIES[route] ?? BODIES["v1/chat/completions"])(system(side ? "09:42" : "09:41")), null, 2);
  return text.replace(/\{\s+("role": .*)\s+(.*)\s+\}/g, "{$1 $2}"); // A message to a line.
}
