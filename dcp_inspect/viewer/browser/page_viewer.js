// @ts-nocheck
// A viewer without a kernel. Every key's data is in the page, with the common parts stored once.

import { explorer } from "./explorer.js";

function pageKeyData({ keys, parts, leftOut }, key, candidate) {
  const stored = keys[key];
  if (!stored) return { name: "", summary: "", notice: leftOut };
  if (stored.drawing === undefined) return stored;
  const { geometry, layouts, candidates } = parts[stored.drawing];
  const places = stored.places && { ...stored.places, ...parts[stored.places.files] };
  return { ...stored, geometry, layout: parts[layouts[candidate]], candidates, places };
}

/** `onKey(id)` is called when another key is chosen, but not for one that `show` is given. */
export function pageViewer(container, data, onKey) {
  let { selection } = data;
  let keyData = pageKeyData(data, selection.key, 0);

  function show(changes) {
    const fresh = "key" in changes ? { shard: null, candidate: 0, dims: null } : {};
    selection = { ...selection, ...fresh, ...changes };
    if ("key" in changes || "candidate" in changes) {
      keyData = pageKeyData(data, selection.key, selection.candidate);
    }
    if (Number.isInteger(selection.color) && !keyData.layout?.mesh.axes[selection.color]) selection.color = "rank";
    view.show({ selection, keyData, faults: data.faults });
  }

  function select(changes) {
    show(changes);
    if ("key" in changes) onKey(selection.key);
  }

  container.replaceChildren();
  const view = explorer(container, { catalog: data.catalog, select, kernel: null });
  return { view, show, select };
}
