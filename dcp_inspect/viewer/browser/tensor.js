// @ts-nocheck
// A tensor's shards in the displayed dimensions. Cuts in the other dimensions make panels.

import { svg } from "./dom.js";
import { fitted, textWidth, tick } from "./figure.js";
import { copiesOf } from "./holdings.js";
import { guideLine } from "./mesh.js";
import { ascending, bestOf, grouped, product, range, rankList, regionText, shapeText } from "./words.js";

export const PANELS_AT_ONCE = 12;

/** For each dimension, where shards begin or end. */
export function cutPoints(shardMap) {
  const solid = shardMap.shards.filter((shard) => !shard.empty);
  return shardMap.shape.map((length, dim) => {
    const edges = solid.flatMap(({ offsets, sizes }) => [offsets[dim], offsets[dim] + sizes[dim]]);
    return ascending([0, length, ...edges.filter((edge) => edge > 0 && edge < length)]);
  });
}

function panelCounts(cuts, dims) {
  return cuts.map((edges, dim) => (dims.includes(dim) ? 1 : Math.max(1, edges.length - 1)));
}

export function panelCount(cuts, dims) {
  return product(panelCounts(cuts, dims));
}

/** The first panel that shows a shard. */
export function panelOf(cuts, dims, shard) {
  return panelCounts(cuts, dims).reduce((number, count, dim) => {
    const at = count > 1 ? Math.max(0, cuts[dim].indexOf(shard.offsets[dim])) : 0;
    return number * count + at;
  }, 0);
}

function panelSpans(cuts, dims, number) {
  const counts = panelCounts(cuts, dims);
  const spans = [];
  for (const dim of range(cuts.length).reverse()) {
    const at = number % counts[dim];
    number = Math.floor(number / counts[dim]);
    const whole = counts[dim] === 1;
    spans[dim] = { low: cuts[dim][at], high: whole ? cuts[dim].at(-1) : cuts[dim][at + 1], whole };
  }
  return spans;
}

/** True proportions would make most tensors a sliver, so they are only hinted at. */
function panelSize(shardMap, [down, across], width, height) {
  if (across === undefined) return { w: Math.min(width, 120), h: Math.min(height, 72) };
  if (down === undefined) return { w: width, h: Math.min(height, 72) };
  const ratio = (shardMap.shape[across] / shardMap.shape[down]) ** 0.25;
  const aspect = Math.min(1.8, Math.max(0.7, ratio));
  const h = Math.min(height, width / aspect);
  return { w: h * aspect, h };
}

function arrangement(shardMap, axes, count, width, height) {
  const left = axes[0] === undefined ? 2 : textWidth(String(shardMap.shape[axes[0]])) + 8;
  const top = (count > 1 ? 15 : 0) + (axes[1] === undefined ? 2 : 16);
  const options = range(count).map((less) => {
    const [columns, rows] = [less + 1, Math.ceil(count / (less + 1))];
    const room = [width / columns - left - 10, Math.max(20, height / rows - top - 10)];
    return { columns, rows, left, top, ...panelSize(shardMap, axes, Math.max(room[0], 1), room[1]) };
  });
  return bestOf(options, ({ w, h }) => w * h);
}

/** The ends, and as many other edges as have room for a label. */
function labelledEdges(edges, length, pixels, room) {
  if (pixels < room) return [0];
  const apart = (a, b) => ((b - a) / length) * pixels >= room;
  const step = 2 ** Math.max(0, Math.ceil(Math.log2(((edges.length - 1) * room) / pixels)));
  const kept = [0];
  edges.forEach((edge, at) => {
    if (at % step === 0 && apart(kept.at(-1), edge) && apart(edge, length)) kept.push(edge);
  });
  return [...kept, length];
}

function rulers(shape, cuts, [down, across], { x, y, w, h }) {
  const marks = [svg("rect", { x, y, width: w, height: h, class: "dv-frame" })];
  if (down !== undefined) {
    for (const edge of labelledEdges(cuts[down], shape[down], h, 18)) {
      const at = Math.min(h - 4, Math.max(4, (edge / shape[down]) * h));
      marks.push(tick(x - 5, y + at, String(edge), "end"));
    }
  }
  if (across !== undefined) {
    const length = shape[across];
    for (const edge of labelledEdges(cuts[across], length, w, 1.5 * textWidth(`${length}`) + 6)) {
      const anchor = edge === 0 ? "start" : edge === length ? "end" : "middle";
      marks.push(tick(x + (edge / length) * w, y - 8, String(edge), anchor));
    }
  }
  return marks;
}

/** Where a box lies in a panel, or null if it is not in it. */
function projected(box, spans, [down, across], panel) {
  const parts = [];
  for (const [dim, { low, high }] of spans.entries()) {
    const start = Math.max(low, box.offsets[dim]);
    const end = Math.min(high, box.offsets[dim] + box.sizes[dim]);
    if (start >= end) return null;
    parts.push([start / high, (end - start) / high]);
  }
  const [[top, h], [left, w]] = [parts[down] ?? [0, 1], parts[across] ?? [0, 1]];
  return { x: panel.x + left * panel.w, y: panel.y + top * panel.h, w: w * panel.w, h: h * panel.h };
}

/** Who else has a shard, spelled long and short. Only a stored copy is called a copy. */
function otherHolders(shard, isImagined) {
  if (shard.holders.length < 2 && !shard.damage) return [];
  const { sound, damaged, presumed } = copiesOf(shard);
  const stored = sound.filter((rank) => rank !== shard.writer);
  const others = [...stored, ...presumed];
  if (isImagined && !shard.damage) return others.length ? [`also on ${rankList(others)}`, `+ ${grouped(others.length)} more`] : [];
  if (shard.damage?.severity === "error") return ["no sound copy", "lost"];
  if (damaged.length) return [`damaged on ${rankList(damaged)}`, `${grouped(damaged.length)} damaged`];
  const count = stored.length === 1 ? "1 copy" : `${grouped(stored.length)} copies`;
  if (stored.length) return [`copy saved by ${rankList(stored)}`, `+ ${count}`];
  return presumed.length ? [`presumed on ${rankList(presumed)}`, `+ ${grouped(presumed.length)} presumed`] : [];
}

function shardLook(shard, paint, isImagined) {
  const { color, label } = paint.ofShard(shard);
  const name = shard.writer < 0 ? `shard ${shard.id}` : `rank ${shard.writer}`;
  const damaged = shard.damage?.severity === "error";
  const unsound = shard.findings.find(({ severity, code }) => severity === "error" && code !== "differs");
  const detail = label ?? (damaged ? shard.damage.code : (unsound?.code ?? shapeText(shard.sizes)));
  const look = damaged ? { look: "broken", hatch: "damage" } : { look: "solid" };
  const lines = [[name, name.split(" ")[1]], [detail].flat(), otherHolders(shard, isImagined)];
  return { id: shard.id, color, lines, ...look };
}

function faultLook(hatch, name, words) {
  return (box) => {
    const caption = `${words} ${regionText(box)}.`;
    return { id: null, look: "clear", hatch, lines: name ? [[name]] : [], caption };
  };
}

export function tensorDrawing(shardMap, paint, { cuts, dims, firstPanel = 0 }, width, height) {
  if (shardMap.shape.includes(0)) return { width: 1, height: 1, cells: [], decor: [] };
  const axes = dims.length === 2 ? dims : [undefined, dims[0]];
  const total = panelCount(cuts, dims);
  const plan = arrangement(shardMap, axes, Math.min(total, PANELS_AT_ONCE), width, height);
  const [stepX, stepY] = [plan.left + plan.w + 10, plan.top + plan.h + 10];
  const layers = [
    [shardMap.shards, (shard) => shardLook(shard, paint, shardMap.isImagined)],
    [shardMap.gaps, faultLook("damage", "hole", "No shard covers")],
    [shardMap.overlaps, faultLook("overlap", null, "Several shards claim")],
  ];
  const [cells, decor] = [[], []];
  for (const at of range(Math.min(total - firstPanel, PANELS_AT_ONCE))) {
    const spans = panelSpans(cuts, dims, firstPanel + at);
    const x = (at % plan.columns) * stepX + plan.left;
    const y = Math.floor(at / plan.columns) * stepY + plan.top;
    const panel = { x, y, w: plan.w, h: plan.h };
    decor.push(rulers(shardMap.shape, cuts, axes, panel));
    if (total > 1) {
      const caption = `[${spans.map((s) => (s.whole ? ":" : `${s.low}:${s.high}`)).join(", ")}]`;
      decor.push(tick(x, y - plan.top + 7, fitted(caption, plan.w + 8), "start"));
    }
    for (const [boxes, lookOf] of layers) {
      for (const box of boxes) {
        const place = projected(box, spans, axes, panel);
        if (place) cells.push({ ...place, ...lookOf(box) });
      }
    }
  }
  return { width: plan.columns * stepX - 6, height: plan.rows * stepY - 6, cells, decor };
}

/** One line for each dimension that is displayed or cut: which way it runs, and who cuts it. */
export function tensorGuide(shardMap, { cuts, dims }) {
  const symbols = dims.length === 2 ? ["↓", "→"] : ["→"];
  return shardMap.shape.map((length, dim) => {
    const pieces = cuts[dim].length - 1;
    if (!dims.includes(dim) && pieces < 2) return null;
    const cutters = shardMap.layout.mesh.axes.filter((axis) => axis.dim === dim && axis.size > 1);
    const by = cutters.length ? ` by ${cutters.map((axis) => axis.name).join(" and ")}` : "";
    const effect = pieces > 1 ? `cut in ${pieces}${by}` : "whole";
    return guideLine(symbols[dims.indexOf(dim)] ?? "▦", `dim ${dim}`, String(length), effect);
  });
}
