// @ts-nocheck
// A drawing of rectangles that can be hovered, clicked, stepped through and lit up.
// Cells that look alike share one path, so thousands of ranks need only a few elements.
//
// A cell is {id, x, y, w, h, color, look, hatch, lines}. Each line is a list of spellings, of
// which the first that fits is shown. Cells with a null id cannot be chosen.

import { fill, svg, uniqueId } from "./dom.js";
import { inkOn } from "./paint.js";
import { groupsOf } from "./words.js";

const LINE_HEIGHT = 14;
const MOST_LABELS = 1100;
const STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export function textWidth(text, size = 10) {
  return text.length * size * 0.62;
}

export function tick(x, y, text, anchor = "middle") {
  return svg("text", { x, y, class: "dv-tick", "text-anchor": anchor }, text);
}

/** The text, shortened in the middle if it is wider than `width`. */
export function fitted(text, width) {
  const room = Math.max(3, Math.floor(width / textWidth("x")));
  if (text.length <= room) return text;
  return `${text.slice(0, Math.ceil((room - 1) / 2))}…${text.slice(-Math.floor((room - 1) / 2))}`;
}

function outline({ x, y, w, h }) {
  const gap = Math.min(w, h) > 24 ? 1 : Math.min(w, h) > 6 ? 0.5 : 0;
  return `M${x + gap} ${y + gap}h${w - 2 * gap}v${h - 2 * gap}h${2 * gap - w}z`;
}

function pathsBy(cells, styleOf) {
  const styled = cells.map((cell) => ({ cell, style: styleOf(cell) })).filter(({ style }) => style);
  const alike = groupsOf(styled, ({ style }) => `${style.class} ${style.fill}`).values();
  return [...alike].map((group) => svg("path", { ...group[0].style, d: group.map(({ cell }) => outline(cell)).join("") }));
}

function cellLabels(cell, noun) {
  const sizes = [cell.h >= 22 && cell.w >= 30 ? 12 : 9, 10, 10];
  const room = cell.h < 11 ? 0 : Math.max(1, Math.floor((cell.h - 4) / LINE_HEIGHT));
  const shown = cell.lines
    .slice(0, room)
    .map((spellings, at) => spellings.find((text) => textWidth(text, sizes[at]) <= cell.w - 3));
  const lines = shown[0] ? shown.filter(Boolean) : [];
  const top = cell.y + cell.h / 2 - ((lines.length - 1) * LINE_HEIGHT) / 2;
  const solid = cell.look === "solid" && !cell.hatch;
  return lines.map((text, at) =>
    svg("text", {
      x: cell.x + cell.w / 2,
      y: top + at * LINE_HEIGHT,
      class: `dv-label ${at ? "" : "dv-name"} ${cell.hatch ? "dv-halo" : ""} dv-on-${cell.look}`,
      "font-size": sizes[at],
      fill: solid ? inkOn(cell.color) : "currentColor",
      [`data-${noun}`]: at ? null : cell.id,
    }, text),
  );
}

function drawnCells(cells, id, noun) {
  const small = (cell) => (Math.min(cell.w, cell.h) < 10 ? " dv-small" : "");
  const body = (cell) => ({ class: `dv-${cell.look}${small(cell)}`, fill: cell.color ?? "none" });
  const hatch = (cell) =>
    cell.hatch && { class: `dv-hatch-${cell.hatch}${small(cell)}`, fill: `url(#${id}-${cell.hatch})` };
  const labels = cells.length <= MOST_LABELS ? cells.map((cell) => cellLabels(cell, noun)) : [];
  return [pathsBy(cells, body), pathsBy(cells, hatch), labels];
}

function hatchings(id) {
  const stripes = (name, angle) =>
    svg("pattern", {
      id: `${id}-${name}`,
      width: 7,
      height: 7,
      patternUnits: "userSpaceOnUse",
      patternTransform: `rotate(${angle})`,
    }, svg("path", { d: "M3 0v7", class: `dv-stripe-${name}` }));
  return svg("defs", {}, stripes("damage", 45), stripes("overlap", -45));
}

/** A sliver is thickened, so that it can be seen when lit. */
function visible(cell) {
  const [w, h] = [Math.max(cell.w, 5), Math.max(cell.h, 5)];
  return { ...cell, x: cell.x - (w - cell.w) / 2, y: cell.y - (h - cell.h) / 2, w, h };
}

function neighbour(cells, from, [dx, dy]) {
  let [best, nearest] = [from, Infinity];
  for (const cell of cells) {
    const x = cell.x + cell.w / 2 - from.x - from.w / 2;
    const y = cell.y + cell.h / 2 - from.y - from.h / 2;
    const [ahead, aside] = [x * dx + y * dy, Math.abs(x * dy + y * dx)];
    if (ahead > 1e-9 && cell.id !== from.id && ahead + 50 * aside < nearest) {
      [best, nearest] = [cell, ahead + 50 * aside];
    }
  }
  return best;
}

/** `noun` names the ids, and `chosen()` gives the id that is picked now, or null. */
export function figure({ width, height, cells, decor }, { label, noun, chosen, onHover, onPick }) {
  const id = uniqueId();
  const base = svg("g", { class: "dv-base" }, drawnCells(cells, id, noun));
  const overlay = svg("g", { class: "dv-overlay" });
  const choosable = cells.filter((cell) => cell.id !== null);
  let hovered = null;

  function cellAt(event) {
    const corner = node.getBoundingClientRect();
    const scale = width / corner.width;
    const [x, y] = [(event.clientX - corner.left) * scale, (event.clientY - corner.top) * scale];
    const under = cells.filter((c) => x >= c.x && x < c.x + c.w && y >= c.y && y < c.y + c.h);
    return under.findLast((cell) => cell.id !== null) ?? under[0] ?? null;
  }

  function hover(cell) {
    if (cell === hovered) return;
    hovered = cell;
    node.classList.toggle("dv-pointing", cell !== null && cell.id !== null);
    onHover(cell);
  }

  function onkeydown(event) {
    const from = choosable.find((cell) => cell.id === chosen());
    if (event.key === "Escape") onPick(null);
    else if (event.key in STEPS && choosable.length) {
      hover(null);
      onPick((from ? neighbour(choosable, from, STEPS[event.key]) : choosable[0]).id);
    } else return;
    event.preventDefault();
    event.stopPropagation();
  }

  const node = svg("svg", {
    width,
    height,
    viewBox: `0 0 ${width} ${height}`,
    class: "dv-figure",
    tabindex: 0,
    role: "application",
    "aria-label": label,
    "aria-description": `The arrow keys choose a ${noun}, and Escape clears the choice.`,
    onpointermove: (event) => hover(cellAt(event)),
    onpointerleave: () => hover(null),
    onclick: (event) => {
      const picked = cellAt(event)?.id ?? null;
      onPick(picked === chosen() ? null : picked);
    },
    onkeydown,
  }, hatchings(id), decor, base, overlay);

  /** `lit` maps ids to kinds, and everything else fades. With null, nothing fades. */
  function light(lit) {
    const shining = lit ? cells.filter((cell) => lit.has(cell.id)).map(visible) : [];
    const ring = (cell) => ({ class: `dv-ring-${lit.get(cell.id)}`, fill: "none" });
    base.classList.toggle("dv-faded", lit !== null);
    const backing = pathsBy(shining, () => ({ class: "dv-backing" }));
    fill(overlay, backing, drawnCells(shining, id, "lit"), pathsBy(shining, ring));
  }

  return { node, light };
}
