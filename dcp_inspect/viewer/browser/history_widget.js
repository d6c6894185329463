// The heat map of a run in a notebook. Python puts the viewer below it.

import { historyMap } from "./history_map.js";
import { kernelLink, unpacked } from "./kernel.js";

async function render({ model, el }) {
  const data = await unpacked(model.get("_map"));
  const link = kernelLink(model, ["_row"], () => map.mark(model.get("_row")));
  const map = historyMap(el, data, ({ row }) => link.ask("open", { row }, "Reading the tensor…"), link.status);
  map.mark(model.get("_row"));
  return link.close;
}

export default { render };
