// Draws a run's heat map for a given width, so that its labels keep their size. history_map.js calls it.

import { svg } from "./dom.js";
import { textWidth } from "./figure.js";

/**
 * @typedef {{color: string, target: number, isOdd: boolean}} Cell
 * @typedef {object} Panel
 * @property {string} role
 * @property {string[]} layers
 * @property {Cell[][]} cells
 * @property {{low: string, high: string, colors: string[]}} scale
 * @typedef {object} MapShapes
 * @property {string[]} columns
 * @property {{target: number, isFaulty: boolean}[]} steps
 * @property {Panel[]} panels
 * @property {[column: number, rate: number][][]} rates
 * @typedef {object} Actions
 * @property {(target: number) => void} open
 * @property {(target: number | null) => void} hover
 * @property {(target: number) => string} describe
 * @typedef {{left: number, right: number, columnWidth: number}} Frame
 * @typedef {{x: number, y: number, width: number, height: number}} Rectangle
 * @typedef {(place: Rectangle, target: number, look: object, takesFocus: boolean) => Element} DrawCell
 */

const FONT_SIZE = 11;
const TITLE_HEIGHT = 22;
const LABEL_HEIGHT = 13;
const STEP_HEIGHT = 14;
const RATES_HEIGHT = 60;
const RAMP_STEP = 4;

/**
 * @param {number} x
 * @param {number} y
 * @param {string} text
 */
function mapText(x, y, text, anchor = "start", isTitle = false) {
  const attributes = { "text-anchor": anchor, "dominant-baseline": "central", "font-weight": isTitle ? 600 : null };
  return svg("text", { x, y, "font-size": FONT_SIZE, ...attributes }, text);
}

/**
 * A layer's number is at its end, so the start gives way.
 * @param {string} name
 * @param {number} width
 */
function endOf(name, width) {
  const room = Math.floor(width / textWidth("x", FONT_SIZE));
  return name.length <= room ? name : `…${name.slice(1 - room)}`;
}

/**
 * The names of as many steps as have room.
 * @param {string[]} columns
 * @param {Frame} frame
 * @param {number} y
 */
function stepLabels(columns, { left, right, columnWidth }, y) {
  const widest = Math.max(...columns.map((name) => textWidth(name, FONT_SIZE)));
  const every = Math.ceil((widest + 8) / columnWidth);
  const labels = [];
  for (let column = 0; column < columns.length; column += every) {
    const x = left + (column + 0.5) * columnWidth;
    if (x + textWidth(columns[column], FONT_SIZE) / 2 <= right) labels.push(mapText(x, y, columns[column], "middle"));
  }
  return labels;
}

/**
 * One cell for each step as a whole, which shows whether it is sound.
 * @param {MapShapes} data
 * @param {Frame} frame
 * @param {DrawCell} drawCell
 */
function stepStrip(data, frame, drawCell) {
  const y = LABEL_HEIGHT + 2;
  const cells = data.steps.map(({ target, isFaulty }, column) => {
    const place = { x: frame.left + column * frame.columnWidth, y, width: frame.columnWidth, height: STEP_HEIGHT };
    return drawCell(place, target, { class: isFaulty ? "dv-step dv-faulty" : "dv-step" }, isFaulty);
  });
  const name = mapText(frame.left - 6, y + STEP_HEIGHT / 2, "whole step", "end");
  return { nodes: [stepLabels(data.columns, frame, LABEL_HEIGHT / 2), name, cells], bottom: y + STEP_HEIGHT + 4 };
}

/**
 * @param {Panel["scale"]} scale
 * @param {number} right
 * @param {number} y
 */
function colorScale({ low, high, colors }, right, y) {
  const end = right - textWidth(high, FONT_SIZE) - 5;
  const start = end - RAMP_STEP * colors.length;
  const ramp = colors.map((fill, at) => svg("rect", { x: start + RAMP_STEP * at, y: y - 5, width: RAMP_STEP, height: 10, fill }));
  return [mapText(start - 5, y, low, "end"), ramp, mapText(end + 5, y, high)];
}

/**
 * @param {Panel} panel
 * @param {Frame} frame
 * @param {number} top
 * @param {DrawCell} drawCell
 */
function layerPanel(panel, { left, right, columnWidth }, top, drawCell) {
  const height = Math.max(5, Math.min(16, 260 / panel.layers.length));
  const every = Math.ceil(LABEL_HEIGHT / height);
  const middle = top + TITLE_HEIGHT / 2;
  const nodes = [mapText(0, middle, panel.role, "start", true), colorScale(panel.scale, right, middle)];
  const rings = [];
  for (const [line, layer] of panel.layers.entries()) {
    const y = top + TITLE_HEIGHT + line * height;
    if (line % every === 0) nodes.push(mapText(left - 6, y + height / 2, endOf(layer, left - 6), "end"));
    for (const [column, { color, target, isOdd }] of panel.cells[line].entries()) {
      const x = left + column * columnWidth;
      nodes.push(drawCell({ x, y, width: columnWidth, height }, target, { fill: color }, isOdd));
      if (isOdd) rings.push(svg("circle", { class: "dv-ring", cx: x + columnWidth / 2, cy: y + height / 2, r: Math.min(3.5, height / 2) }));
    }
  }
  return { nodes: [nodes, rings], bottom: top + TITLE_HEIGHT + panel.layers.length * height + 6 };
}

/**
 * @param {MapShapes} data
 * @param {Frame} frame
 * @param {number} top
 */
function ratesPanel({ rates, columns }, frame, top) {
  const { left, right, columnWidth } = frame;
  const title = mapText(0, top + TITLE_HEIGHT / 2, rates.length ? "learning rate" : "no learning rate was found", "start", true);
  const most = rates.flat().reduce((found, [, rate]) => Math.max(found, rate), 0);
  const bottom = top + TITLE_HEIGHT + (rates.length ? RATES_HEIGHT : 0);
  const lines = rates.map((line) => {
    const points = line.map(([at, rate]) => `${left + at * columnWidth},${bottom - (RATES_HEIGHT * Math.max(0, rate)) / (most || 1)}`);
    return svg("polyline", { class: "dv-rate", points: points.join(" ") });
  });
  const nodes = [
    title,
    rates.length > 0 && mapText(left - 6, top + TITLE_HEIGHT + 4, most.toPrecision(3), "end"),
    svg("path", { class: "dv-axis", d: `M${left},${top + TITLE_HEIGHT}V${bottom}H${right}` }),
    lines,
    stepLabels(columns, frame, bottom + 12),
  ];
  return { nodes, bottom: bottom + 22 };
}

/**
 * `outline(target)` marks that target's cell, or none.
 * @param {MapShapes} data
 * @param {number} width
 * @param {Actions} actions
 */
export function historyDrawing(data, width, { open, hover, describe }) {
  const names = ["whole step", ...data.panels.flatMap((panel) => panel.layers)];
  const longest = Math.max(...names.map((name) => textWidth(name, FONT_SIZE)));
  const left = Math.min(longest + 8, Math.max(80, 0.3 * width), 240);
  const frame = { left, right: width - 2, columnWidth: (width - 2 - left) / data.columns.length };
  /** @type {Map<number, Rectangle>} */
  const places = new Map();

  /** @type {DrawCell} */
  function drawCell(place, target, look, takesFocus) {
    if (!places.has(target)) places.set(target, place);
    // Only what is odd takes the focus, or Tab would have thousands of stops.
    const focusable = takesFocus && {
      tabindex: 0,
      role: "button",
      "aria-label": describe(target),
      onkeydown: (/** @type {KeyboardEvent} */ event) => void (event.key === "Enter" && open(target)),
    };
    const pointing = { onclick: () => open(target), onpointerenter: () => hover(target), onpointerleave: () => hover(null) };
    return svg("rect", { ...place, ...look, "data-row": target, ...pointing, ...focusable });
  }

  const parts = [stepStrip(data, frame, drawCell)];
  const bottom = () => parts[parts.length - 1].bottom;
  for (const panel of data.panels) parts.push(layerPanel(panel, frame, bottom(), drawCell));
  parts.push(ratesPanel(data, frame, bottom()));
  const frameOfChoice = svg("rect", { class: "dv-outline" });
  const size = { width, height: bottom(), viewBox: `0 0 ${width} ${bottom()}` };
  const node = svg("svg", size, parts.map((part) => part.nodes), frameOfChoice);

  /** @param {number | null} target */
  function outline(target) {
    const place = (target !== null && places.get(target)) || { x: 0, y: 0, width: 0, height: 0 };
    for (const [name, value] of Object.entries(place)) frameOfChoice.setAttribute(name, value);
  }

  return { node, outline };
}
