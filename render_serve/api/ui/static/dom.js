// Everything reaches the page as a text node, so no request or reply can become markup.
export function element(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child !== null && child !== undefined));
  return node;
}

export function card(title, aside, ...body) {
  const head = element("div", "card-head", element("h2", "", title), element("p", "", ...aside));
  return element("div", "card", head, element("div", "card-body", ...body));
}

export function facts(entries, className = "facts") {
  const pair = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  return element("dl", className, ...Object.entries(entries).map(pair));
}

// Hides `node` if there is nothing to say. A screen reader would repeat an alert that is set again.
export function say(node, ...parts) {
  const said = element("p", "", ...parts);
  if (said.textContent !== node.textContent) node.replaceChildren(...said.childNodes);
  node.hidden = !node.textContent;
}

export const badge = (text, tone = "") => element("span", `badge ${tone}`, text);
export const code = (text) => element("code", "", text);
export const strong = (...parts) => element("strong", "", ...parts);
export const byId = (id) => document.getElementById(id);
export const count = (number) => number.toLocaleString("en-US");
export const short = (hash) => hash.replace(/^([0-9a-f]{12})[0-9a-f]{52}$/, "$1");
