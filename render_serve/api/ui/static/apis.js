import { byId, element, strong } from "./dom.js";

const options = () => [...byId("route").options];
const nameOf = (path) => options().find(({ value }) => `/${value}` === path).text;

// The menu's value for the API at this URL, or under it.
export const routeAt = (url) => options().find(({ value }) => value !== "auto" && url.includes(`/${value}`))?.value;

// Says which API a body was read as. `how` is "menu", "url" or "body": what chose it.
export function apiNote({ api, likely_apis: likely }, how) {
  const chosenBy = { menu: "as chosen", url: "by the command's URL", body: "by its fields" }[how];
  const note = element("span", "", "Read as ", strong(nameOf(api)));
  const doubt = (text) => note.append(element("strong", "fair", ` ⚠ ${text}`));
  if (!likely.length) {
    note.append(".");
    doubt("It has no messages, input or prompt, so it looks like none of these APIs.");
  } else if (!likely.includes(api)) {
    note.append(`, ${chosenBy}.`);
    doubt(`It looks like a body for ${nameOf(likely[0])}.`);
  } else {
    const also = how === "body" && likely.length > 1 ? ` It would also suit ${nameOf(likely[1])}.` : "";
    note.append(`, ${chosenBy}.${also}`);
  }
  return note;
}
