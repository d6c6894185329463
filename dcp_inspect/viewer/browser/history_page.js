// The heat map of a run in an exported page, with a viewer for each checkpoint. The address keeps the cell.

import { followAddress, setAddress } from "./address.js";
import { fill, html, notice } from "./dom.js";
import { historyMap } from "./history_map.js";
import { pageViewer } from "./page_viewer.js";

function startHistory(container, { map: data, viewers, targets, first }) {
  const below = html("section");
  let shown = null;

  function open(row) {
    const [number, key, color] = targets[row] ?? [];
    map.mark(row);
    shown?.view.close();
    shown = number === undefined ? null : pageViewer(below, viewers[number]);
    if (shown) shown.select({ key, color });
    else fill(below, notice("info", "This step is not in the page: it was too much, or could no longer be opened."));
  }

  const cells = data.panels.flatMap((panel) => panel.cells.flat()).filter((cell) => cell.row !== undefined);
  const named = (cell) => ({ at: cell.step, key: data.keys[cell.key] });

  function choose(cell) {
    open(cell.row);
    setAddress(named(cell));
  }

  container.replaceChildren();
  const map = historyMap(container, data, choose);
  container.append(below);
  followAddress((wanted) => {
    const found = cells.find((cell) => Object.entries(named(cell)).every(([name, text]) => wanted.get(name) === text));
    if (found || first !== null) open(found?.row ?? first);
  });
}

startHistory(document.getElementById("viewer"), JSON.parse(document.getElementById("data").textContent));
