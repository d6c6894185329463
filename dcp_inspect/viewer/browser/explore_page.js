// The viewer in an exported page. Every key's data is in the page, with the common parts stored once.

import { explorer } from "./explorer.js";

function pageKeyData({ keys, parts, leftOut }, key, candidate) {
  const stored = keys[key];
  if (!stored) return { name: "", summary: "", notice: leftOut };
  if (stored.drawing === undefined) return stored;
  const { geometry, layouts, candidates } = parts[stored.drawing];
  const places = stored.places && { ...stored.places, ...parts[stored.places.files] };
  return { ...stored, geometry, layout: parts[layouts[candidate]], candidates, places };
}

function startPage(container, data) {
  let { selection } = data;
  let keyData = pageKeyData(data, selection.key, 0);

  function select(changes) {
    const fresh = "key" in changes ? { shard: null, candidate: 0, dims: null } : {};
    selection = { ...selection, ...fresh, ...changes };
    if ("key" in changes || "candidate" in changes) {
      keyData = pageKeyData(data, selection.key, selection.candidate);
    }
    view.show(selection, keyData);
  }

  container.replaceChildren();
  const view = explorer(container, { catalog: data.catalog, hasKernel: false, select });
  view.show(selection, keyData);
}

startPage(document.getElementById("viewer"), JSON.parse(document.getElementById("data").textContent));
