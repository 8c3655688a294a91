import { byId, element } from "./dom.js";

let offered = "";

// `models` is the list of /v1/models. The choice stays for as long as that name is served.
export function offerModels(models) {
  const names = JSON.stringify(models.map(({ id, parent }) => [id, parent]));
  if (names === offered) return; // Drawing again would close the menu.
  offered = names;
  const menu = byId("model");
  const chosen = menu.value;
  const groups = Map.groupBy(models, ({ parent }) => (parent ? `Adapters of ${parent}` : "Models"));
  menu.replaceChildren();
  for (const [label, members] of groups) {
    const group = Object.assign(element("optgroup"), { label });
    for (const { id } of members) group.append(new Option(id, id, false, id === chosen));
    menu.append(group);
  }
  byId("model-choice").hidden = models.length < 2;
}

export const hasSeveralModels = () => !byId("model-choice").hidden;

// The server takes this for a request that names no model.
export function forChosenModel(path) {
  return hasSeveralModels() ? `${path}?model=${encodeURIComponent(byId("model").value)}` : path;
}
