// The heat map of a run in an exported page, with a viewer for each checkpoint. The address keeps the choice.

import { followAddress, setAddress } from "./address.js";
import { html } from "./dom.js";
import { choiceOf, historyMap, namesOf, scrollToAnswer } from "./history_map.js";
import { pageViewer } from "./page_viewer.js";

/**
 * @typedef {object} HistoryPage See `_viewers` in runs/explorer.py.
 * @property {import("./history_map.js").MapData} map
 * @property {number | null} first
 * @property {object[]} viewers
 * @property {Record<number, [viewer: number, key: number, color: string]>} opens
 * @property {Record<number, string>} problems
 */

const LEFT_OUT = "This step was left out, to keep the page small. The widget in a notebook has all steps.";

/**
 * @param {Element} container
 * @param {HistoryPage} page
 */
function startHistory(container, { map: data, first, viewers, opens, problems }) {
  const below = html("section");
  const targets = Object.keys(data.targets).map(Number);
  /** @type {ReturnType<typeof pageViewer> | null} */
  let shown = null;

  /** @param {number} target */
  function open(target) {
    shown?.view.close();
    shown = null;
    below.replaceChildren();
    if (!(target in opens)) return map.mark({ ...choiceOf(data, target), problem: problems[target] ?? LEFT_OUT });
    const [viewer, key, color] = opens[target];
    map.mark(choiceOf(data, target));
    shown = pageViewer(below, viewers[viewer], (/** @type {number} */ chosen) => follow(viewer, chosen));
    shown.show({ key, color });
  }

  /**
   * Another key was chosen in the viewer below. A tensor's target comes before its step's.
   * @param {number} viewer
   * @param {number} key
   */
  function follow(viewer, key) {
    const target = targets.find((one) => opens[one]?.[0] === viewer && opens[one][1] === key);
    if (target === undefined) return;
    map.mark(choiceOf(data, target));
    setAddress(namesOf(data, target));
  }

  /** @param {number} target */
  function choose(target) {
    open(target);
    setAddress(namesOf(data, target));
    scrollToAnswer(shown ? below : map.problem);
  }

  container.replaceChildren();
  const map = historyMap(container, data, choose);
  container.append(below);
  followAddress((/** @type {URLSearchParams} */ wanted) => {
    const named = targets.find((target) => {
      const { at, key = null } = namesOf(data, target);
      return wanted.get("at") === at && wanted.get("key") === key;
    });
    const target = named ?? first;
    if (target !== null) open(target);
  });
}

const [viewerSection, dataScript] = [document.getElementById("viewer"), document.getElementById("data")];
if (viewerSection && dataScript) startHistory(viewerSection, JSON.parse(dataScript.textContent));
