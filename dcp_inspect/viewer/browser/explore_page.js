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
    if (Number.isInteger(selection.color) && !keyData.layout?.mesh.axes[selection.color]) selection.color = "rank";
    view.show({ selection, keyData, faults: data.faults });
    // By name, so that a link still holds for a page that is written again.
    const key = "key" in changes && view.keys.get(selection.key);
    if (key) history.replaceState(null, "", `#${new URLSearchParams({ key: key.text })}`);
  }

  function followAddress() {
    const wanted = new URLSearchParams(location.hash.slice(1)).get("key");
    const found = wanted !== null && view.keyNamed(wanted);
    // A key that is not here is searched for, so that the tree says so.
    select(found ? { key: found.id } : wanted === null ? {} : { search: wanted });
  }

  container.replaceChildren();
  const view = explorer(container, { catalog: data.catalog, select, kernel: null });
  addEventListener("hashchange", followAddress);
  followAddress();
}

startPage(document.getElementById("viewer"), JSON.parse(document.getElementById("data").textContent));
