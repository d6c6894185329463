// @ts-nocheck
// The viewer in a notebook.

import { explorer } from "./explorer.js";
import { kernelLink, packedTrait, unpacked } from "./kernel.js";

const NEED_NO_KERNEL = ["rank", "shard", "dims", "search", "only_marked"];

async function render({ model, el }) {
  const catalog = await unpacked(model.get("_catalog"));
  const packed = ["_key_data", "_faults"].map((name) => packedTrait(model, name));
  let [state, turn] = [null, 0];

  async function follow() {
    const [mine, selection] = [++turn, model.get("_selection")];
    const [keyData, faults] = await Promise.all(packed.map((current) => current()));
    if (mine === turn) view.show((state = { selection, keyData, faults }));
  }

  function select(changes) {
    // These show at once, even while the kernel is busy.
    const local = Object.keys(changes).every((name) => NEED_NO_KERNEL.includes(name));
    const recolours = "color" in changes && !["nan", "diff"].includes(changes.color);
    if (local || recolours) {
      turn++;
      view.show((state = { ...state, selection: { ...state.selection, ...changes } }));
    }
    return link.ask("select", changes);
  }

  const link = kernelLink(model, ["_selection", "_key_data", "_faults"], follow);
  const kernel = {
    status: link.status,
    readValues: async (key, shard) => (await link.ask("values", { key, shard }, "Reading the shard…")).result,
    scanFurther: async () => (await link.ask("scan", {}, null)).result,
  };
  const view = explorer(el, { catalog, select, kernel });
  await follow();
  return () => (link.close(), view.close());
}

export default { render };
