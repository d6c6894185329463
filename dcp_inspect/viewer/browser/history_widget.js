// The heat map of a run in a notebook. Python puts the viewer below it, as a widget of its own.

import { historyMap, scrollToAnswer } from "./history_map.js";
import { kernelLink, unpacked } from "./kernel.js";

const VIEWER_PATIENCE_MS = 10000;

/**
 * Calls back once a viewer other than `before` has been drawn in `box`.
 * @param {Element} box
 * @param {Element | null} before
 * @param {(viewer: Element) => void} found
 */
function onNewViewer(box, before, found) {
  const deadline = performance.now() + VIEWER_PATIENCE_MS;
  function look() {
    const viewer = box.querySelector(".dv-explorer");
    const isDrawn = viewer && viewer !== before && viewer.querySelector(".dv-title");
    if (isDrawn) requestAnimationFrame(() => found(viewer)); // by then it has been laid out
    else if (performance.now() < deadline) requestAnimationFrame(look);
  }
  look();
}

/** @param {{model: {get: (name: string) => any}, el: Element}} widget */
async function render({ model, el }) {
  /** @param {number} target */
  async function open(target) {
    const box = el.closest(".widget-vbox") ?? el;
    const before = box.querySelector(".dv-explorer");
    const { done } = await link.ask("open", { target }, "Reading the tensor…");
    if (model.get("_choice").problem) scrollToAnswer(map.problem);
    else if (done) onNewViewer(box, before, scrollToAnswer);
  }

  const data = await unpacked(model.get("_map"));
  const follow = () => map.mark(model.get("_choice"));
  const link = kernelLink(model, ["_choice"], follow);
  const map = historyMap(el, data, open, link.status);
  follow();
  return () => {
    link.close();
    map.close();
  };
}

export default { render };
