// Everything reaches the page as a text node, so no request or reply can become markup.
export function element(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child !== null && child !== undefined));
  return node;
}

export function table(headings, rows) {
  const line = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return element(
    "table",
    "",
    element("thead", "", line("th", headings)),
    element("tbody", "", ...rows.map((cells) => line("td", cells))),
  );
}

export function showProblem(node, message) {
  node.textContent = message;
  node.hidden = !message;
}

export const byId = (id) => document.getElementById(id);
export const count = (number) => number.toLocaleString("en-US");
export const short = (hash) => hash.replace(/^([0-9a-f]{12})[0-9a-f]{52}$/, "$1");
