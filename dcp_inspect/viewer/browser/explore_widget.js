// The viewer in a notebook.

import { explorer } from "./explorer.js";
import { kernelLink, packedTrait, unpacked } from "./kernel.js";

async function render({ model, el }) {
  const currentKeyData = packedTrait(model, "_key_data");
  let [selection, keyData, turn] = [null, null, 0];

  async function follow() {
    const mine = ++turn;
    const [next, nextKeyData] = [model.get("_selection"), await currentKeyData()];
    if (mine === turn) view.show((selection = next), (keyData = nextKeyData));
  }

  function select(changes) {
    // These need nothing from Python, so they show at once, even while the kernel is busy.
    const local = Object.keys(changes).every((name) => ["rank", "shard", "dims", "search"].includes(name));
    const recolours = "color" in changes && !["nan", "diff"].includes(changes.color);
    if (local || recolours) {
      turn++;
      view.show((selection = { ...selection, ...changes }), keyData);
    }
    link.ask("select", changes);
  }

  async function readValues(key, shard) {
    const answer = await link.ask("values", { key, shard }, "Reading the shard…");
    return answer.result ?? { error: answer.refusal };
  }

  const catalog = await unpacked(model.get("_catalog"));
  const view = explorer(el, { catalog, hasKernel: true, select, readValues });
  const link = kernelLink(model, ["_selection", "_key_data"], { say: view.say, onChange: follow });
  await follow();
  return () => (link.close(), view.close());
}

export default { render };
