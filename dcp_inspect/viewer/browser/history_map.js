// A run's heat map of layers against steps, with the list of what is odd; see runs/map_data.py.
// A target is what a click opens: a tensor at a step, a whole step, or a number that is out of line.

import { WIDTH_BEFORE_LAYOUT, div, fill, html, liveCaption, notice, onWidthChange, widgetRoot } from "./dom.js";
import { historyDrawing } from "./history_drawing.js";
import { button } from "./inputs.js";
import { swatch } from "./paint.js";
import { grouped } from "./words.js";

/**
 * @typedef {[step: number, key: number | null, text: string, cell: number]} Description
 * @typedef {object} MapTexts
 * @property {string} title
 * @property {{tone: string, text: string}} [headline]
 * @property {[name: string, color: string][]} swatches
 * @property {Record<number, Description>} targets
 * @property {string[]} stepNames
 * @property {string[]} keys
 * @property {number[]} listed
 * @property {number} unlisted
 * @typedef {import("./history_drawing.js").MapShapes & MapTexts} MapData
 * @typedef {{target: number, cell: number, caption: string, problem?: string}} Choice
 */

const MAP_HINT = "Click a cell to open its tensor below, against the step before.";

/**
 * The step and the key of a target, as the page's address has them.
 * @param {MapData} data
 * @param {number} target
 * @returns {{at: string, key?: string}}
 */
export function namesOf(data, target) {
  const [step, key] = data.targets[target];
  return key === null ? { at: data.stepNames[step] } : { at: data.stepNames[step], key: data.keys[key] };
}

/**
 * @param {MapData} data
 * @param {number} target
 * @returns {Choice}
 */
export function choiceOf(data, target) {
  const [, , text, cell] = data.targets[target];
  return { target, cell, caption: [...Object.values(namesOf(data, target)), text].join(": ") };
}

/**
 * Scrolls just far enough to show what a click has opened: the viewer's drawings, or why there are none.
 * @param {Element} below
 */
export function scrollToAnswer(below) {
  const answer = below.querySelector(".dv-figures:not(:empty)") ?? below.querySelector(".dv-main") ?? below;
  answer.scrollIntoView({ block: "nearest" });
}

/**
 * @param {Element} container
 * @param {MapData} data
 * @param {(target: number) => void} open Called for a click.
 * @param {Element | null} status
 */
export function historyMap(container, data, open, status = null) {
  const [caption, plate, problem] = [liveCaption(), div("plate"), div("problem")];
  /** @type {Choice | null} */
  let chosen = null;
  /** @type {ReturnType<typeof historyDrawing> | null} */
  let drawing = null;
  let drawnWidth = 0;

  /** @param {number | null} hovered */
  function tell(hovered) {
    fill(caption, hovered === null ? chosen?.caption : choiceOf(data, hovered).caption);
  }

  function draw() {
    const width = plate.clientWidth || WIDTH_BEFORE_LAYOUT;
    if (width === drawnWidth) return;
    drawnWidth = width;
    const describe = (/** @type {number} */ target) => choiceOf(data, target).caption;
    drawing = historyDrawing(data, width, { open, hover: tell, describe });
    drawing.outline(chosen?.cell ?? null);
    fill(plate, drawing.node);
  }

  /** @param {Choice | null} choice */
  function mark(choice) {
    chosen = choice;
    drawing?.outline(choice?.cell ?? null);
    for (const [target, link] of links) link.setAttribute("aria-pressed", String(target === choice?.target));
    fill(problem, choice?.problem ? notice("error", choice.problem) : null);
    tell(null);
  }

  /** @type {Map<number, Element>} */
  const links = new Map();
  for (const target of data.listed) {
    links.set(target, button(choiceOf(data, target).caption, () => open(target), { class: "dv-link" }));
  }
  const rest = data.unlisted > 0 && div("faint", `The history's anomalies, in Python, have ${grouped(data.unlisted)} more.`);
  const list = links.size > 0 && div("oddities", [...links.values()], rest);
  const headline = data.headline && notice(data.headline.tone, html("b", {}, data.headline.text));
  const swatches = data.swatches.map(([name, color]) => swatch("solid", name, color));
  const masthead = div("masthead", html("b", {}, data.title), div("legend", "○ anomaly", swatches));
  const side = div("side", status, headline, list, plate, caption, problem, div("faint", MAP_HINT));
  const root = widgetRoot("history", masthead, side);
  container.append(root);
  draw();
  return { mark, problem, close: onWidthChange(root, draw) };
}
