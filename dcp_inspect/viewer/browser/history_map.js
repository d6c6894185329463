// A run's heat map of layers against steps; see runs/explorer.py. A cell stands for one tensor at one step.

import { div, fill, html, liveCaption, svg, widgetRoot } from "./dom.js";
import { swatch } from "./paint.js";

const MAP = { width: 1000, left: 230, right: 10, head: 22, rates: 60, ticks: 14 };
const MAP_HINT = "Click a cell to open its tensor below, against the step before.";

function mapText(x, y, text, anchor = "start", attributes = {}) {
  return svg("text", { x, y, "text-anchor": anchor, "dominant-baseline": "central", ...attributes }, text);
}

function mapPanel(data, panel, top, step, watch) {
  const height = Math.max(5, Math.min(16, 260 / panel.layers.length));
  const every = Math.ceil(13 / height);
  const nodes = [
    mapText(MAP.left, top + MAP.head / 2, panel.role, "start", { "font-weight": 600 }),
    mapText(MAP.width - MAP.right - 155, top + MAP.head / 2, panel.scale.low, "end"),
    panel.scale.colors.map((color, at) =>
      svg("rect", { x: MAP.width - MAP.right - 150 + 5 * at, y: top + 6, width: 5.5, height: 10, fill: color }),
    ),
    mapText(MAP.width - MAP.right - 45, top + MAP.head / 2, panel.scale.high),
  ];
  panel.layers.forEach((layer, line) => {
    const y = top + MAP.head + line * height;
    if (line % every === 0) nodes.push(mapText(MAP.left - 6, y + height / 2, layer, "end"));
    panel.cells[line].forEach((cell, column) => {
      const x = MAP.left + column * step;
      const box = svg("rect", { x, y, width: step, height, fill: cell.color, "data-row": cell.row });
      if (cell.row !== undefined) watch(box, cell);
      nodes.push(box);
      const r = Math.min(3.5, step / 2, height / 2);
      if (cell.odd) nodes.push(svg("circle", { class: "dv-ring", cx: x + step / 2, cy: y + height / 2, r }));
    });
  });
  return { nodes, bottom: top + MAP.head + panel.layers.length * height + 6 };
}

function mapRates(data, top, step) {
  const most = Math.max(0, ...data.rates.flat().map(([, rate]) => rate));
  const bottom = top + MAP.head + MAP.rates;
  const point = ([at, rate]) => `${MAP.left + at * step},${bottom - (MAP.rates * Math.max(0, rate)) / (most || 1)}`;
  const every = Math.ceil(data.columns.length / MAP.ticks);
  const nodes = [
    mapText(MAP.left, top + MAP.head / 2, "learning rate", "start", { "font-weight": 600 }),
    mapText(MAP.left - 6, top + MAP.head, data.rates.length ? most.toPrecision(3) : "none was found", "end"),
    mapText(MAP.left - 6, bottom + 12, "step", "end"),
    svg("path", { class: "dv-axis", d: `M${MAP.left},${top + MAP.head}V${bottom}H${MAP.width - MAP.right}` }),
    data.rates.map((line) => svg("polyline", { class: "dv-rate", points: line.map(point).join(" ") })),
    data.columns.map((name, at) => at % every === 0 && mapText(MAP.left + (at + 0.5) * step, bottom + 12, name, "middle")),
  ];
  return { nodes, bottom: bottom + 24 };
}

/** `open(cell)` is called for a click. `mark(row)` outlines and names the cell of that row, if any. */
export function historyMap(container, data, open, status = null) {
  const caption = liveCaption();
  const outline = svg("rect", { class: "dv-outline" });
  const step = (MAP.width - MAP.left - MAP.right) / data.columns.length;
  const drawn = new Map();
  let marked = null;

  function tell(about = marked) {
    fill(caption, about?.text);
  }

  function watch(box, cell) {
    const text = `${cell.step}: ${data.keys[cell.key]}: ${cell.text}`;
    drawn.set(cell.row, { box, text });
    box.onclick = () => open(cell);
    box.onpointerenter = () => tell(drawn.get(cell.row));
    box.onpointerleave = () => tell();
    if (!cell.odd) return;
    // Only anomalies take the focus, or Tab would have thousands of stops.
    for (const [name, value] of [["tabindex", 0], ["role", "button"], ["aria-label", text]]) box.setAttribute(name, value);
    box.onkeydown = (event) => event.key === "Enter" && open(cell);
  }

  function mark(row) {
    marked = drawn.get(row) ?? null;
    for (const name of ["x", "y", "width", "height"]) outline.setAttribute(name, marked?.box.getAttribute(name) ?? 0);
    tell();
  }

  let top = 0;
  const stacked = ({ nodes, bottom }) => ((top = bottom), nodes);
  const parts = data.panels.map((panel) => stacked(mapPanel(data, panel, top, step, watch)));
  parts.push(stacked(mapRates(data, top, step)));
  const legend = div("legend", "○ anomaly", data.swatches.map(([name, color]) => swatch("solid", name, color)));
  const masthead = div("masthead", html("b", {}, data.title), legend);
  const drawing = svg("svg", { viewBox: `0 0 ${MAP.width} ${top}` }, parts, outline);
  container.append(widgetRoot("history", masthead, status, div("side", drawing, caption, div("faint", MAP_HINT))));
  return { mark };
}
