// @ts-nocheck
// The traffic of a load: ribbons from saving ranks on the left to loading ranks on the right.

import { fill, svg } from "./dom.js";
import { tick } from "./figure.js";
import { rankColor } from "./paint.js";
import { ascending, groupsOf, sum } from "./words.js";

const MARGIN = 26;
const BAR = 8;

/** Each rank's bar. `at` moves down it as ribbons are attached. */
function stackedBars(flows, side, gap, scale) {
  const bars = new Map(ascending(flows.map((flow) => flow[side])).map((rank) => [rank, { h: 0 }]));
  for (const flow of flows) bars.get(flow[side]).h += flow.read * scale;
  let y = 2;
  for (const bar of bars.values()) {
    bar.y = bar.at = y;
    y += bar.h + gap / Math.max(1, bars.size - 1);
  }
  return bars;
}

function ribbon(from, to, thickness, left, right) {
  const middle = (left + right) / 2;
  const [a, b] = [from.at, to.at];
  from.at += thickness;
  to.at += thickness;
  return (
    `M${left} ${a}C${middle} ${a} ${middle} ${b} ${right} ${b}v${thickness}` +
    `C${middle} ${to.at} ${middle} ${from.at} ${left} ${from.at}z`
  );
}

function drawnBars(bars, palette, x, labelX, anchor) {
  return [...bars].map(([rank, { y, h }]) => [
    svg("rect", { x, y, width: BAR, height: h, fill: rankColor(palette, rank) }),
    h >= 9 && tick(labelX, y + h / 2, String(rank), anchor),
  ]);
}

/** `flows` are {saver, loader, read}. `light` takes a test of flows, or null. */
export function flowFigure(flows, palette, width, height) {
  const gap = 0.12 * height;
  const scale = (height - gap - 4) / (sum(flows.map((flow) => flow.read)) || 1);
  const [savers, loaders] = ["saver", "loader"].map((side) => stackedBars(flows, side, gap, scale));
  const [left, right] = [MARGIN + BAR, width - MARGIN - BAR];
  const bands = flows.map((flow) => ({
    flow,
    color: rankColor(palette, flow.saver),
    d: ribbon(savers.get(flow.saver), loaders.get(flow.loader), flow.read * scale, left, right),
  }));
  const ribbons = svg("g", { class: "dv-ribbons" });

  function light(isLit) {
    const lookOf = ({ flow }) => (!isLit ? "plain" : isLit(flow) ? "lit" : "unlit");
    const alike = groupsOf(bands, (band) => `${lookOf(band)} ${band.color}`).values();
    const path = (group) =>
      svg("path", { d: group.map(({ d }) => d).join(""), fill: group[0].color, class: `dv-ribbon-${lookOf(group[0])}` });
    fill(ribbons, [...alike].map(path));
  }

  const attributes = { width, height, role: "img", "aria-label": "Traffic", class: "dv-figure" };
  const node = svg("svg", { ...attributes, viewBox: `0 0 ${width} ${height}` },
    ribbons,
    drawnBars(savers, palette, MARGIN, MARGIN - 4, "end"),
    drawnBars(loaders, palette, right, right + BAR + 4, "start"));
  return { node, light };
}
