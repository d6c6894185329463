// @ts-nocheck
// The colourings. Each gives a shard or a rank a colour and a short label, and has a legend.

import { div, span, html } from "./dom.js";
import { coordinates, holdingsOf } from "./holdings.js";
import { bestOf, brief, byteSize, grouped, largest, range, sum } from "./words.js";

// Both stay distinct under colour blindness: Okabe and Ito's colours, and ColorBrewer's ramps.
const AXIS_COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#f0e442", "#d55e00"];
const AMOUNT_RAMP = ["#edf8b1", "#7fcdbb", "#1d91c0", "#253494"];
const FAULT_RAMP = ["#fed976", "#fd8d3c", "#e31a1c", "#800026"];
export const SIGNED_RAMP = ["#2166ac", "#92c5de", "#f7f7f7", "#f4a582", "#b2182b"];
const CALM = "#b8c4cc";
const HARMLESS = "#cfe6f5";
const NOT_A_NUMBER = "#5b1a8f";
const WARNING = "#e69f00";

export function channels(color) {
  return [1, 3, 5].map((at) => parseInt(color.slice(at, at + 2), 16));
}

export function onRamp(ramp, share) {
  // Few enough steps that cells of one colour can share a path.
  const position = (Math.round(Math.min(1, Math.max(0, share)) * 64) / 64) * (ramp.length - 1);
  const low = Math.min(Math.floor(position), ramp.length - 2);
  const [from, to] = [channels(ramp[low]), channels(ramp[low + 1])];
  const mixed = from.map((value, at) => Math.round(value + (to[at] - value) * (position - low)));
  return `#${mixed.map((value) => value.toString(16).padStart(2, "0")).join("")}`;
}

export function inkOn(color) {
  const [red, green, blue] = channels(color).map((value) => (value / 255) ** 2.2);
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.18 ? "#000" : "#fff";
}

export function swatch(look, text, color) {
  const patch = html("i", { class: `dv-swatch dv-swatch-${look}` });
  if (color) patch.style.background = color;
  return span("key", patch, text);
}

export function rampKey(ramp, low, high) {
  const bar = html("i", { class: "dv-ramp" });
  bar.style.background = `linear-gradient(to right, ${ramp.join(", ")})`;
  return span("key", low, bar, high);
}

export function rankColor(palette, rank) {
  return rank < 0 ? palette.unknown : palette.ranks[rank % palette.ranks.length];
}

function byRank(palette) {
  const ofRank = (rank) => ({ color: rankColor(palette, rank) });
  return { ofRank, ofShard: (shard) => ofRank(shard.writer), legend: [], tintsReplicas: true };
}

function byAxis(shardMap, palette, axis) {
  const { name, size } = shardMap.layout.mesh.axes[axis];
  const few = size <= AXIS_COLORS.length;
  const colorAt = (at) => (few ? AXIS_COLORS[at] : onRamp(AMOUNT_RAMP, at / (size - 1)));
  const ofRank = (rank) => {
    const at = coordinates(shardMap, rank)?.[axis];
    return { color: at === undefined ? palette.unknown : colorAt(at) };
  };
  const legend = few
    ? [span("key", name), range(size).map((at) => swatch("solid", String(at), colorAt(at)))]
    : rampKey(AMOUNT_RAMP, `${name} 0`, String(size - 1));
  return { ofRank, ofShard: (shard) => ofRank(shard.writer), legend };
}

function byBytes(shardMap) {
  const written = (rank) => sum(holdingsOf(shardMap, rank).map((h) => h.wrote * h.shard.nbytes));
  const amounts = [...shardMap.shards.map((s) => s.nbytes), ...[...shardMap.held.keys()].map(written)];
  const most = largest(amounts);
  const look = (n) => ({ color: onRamp(AMOUNT_RAMP, n / (most || 1)), label: byteSize(n) });
  return {
    ofRank: (rank) => look(written(rank)),
    ofShard: (shard) => look(shard.nbytes),
    legend: rampKey(AMOUNT_RAMP, "bytes of this tensor: 0", byteSize(most)),
  };
}

/** A rank looks like the worst shard that it holds. */
function byBadness(shardMap, badness, ofShard, legend) {
  const ofRank = (rank) => {
    const shards = holdingsOf(shardMap, rank).map((holding) => holding.shard);
    if (!shards.length) return { color: CALM };
    return ofShard(bestOf(shards, badness));
  };
  return { ofRank, ofShard, legend };
}

function byFindings(shardMap, palette) {
  const colors = [CALM, WARNING, palette.damage];
  const findingsOf = ({ damage, findings }) => (damage ? [damage, ...findings] : findings);
  const worstOf = (shard) => findingsOf(shard).find(({ severity }) => severity === "error") ?? findingsOf(shard)[0];
  const badness = (shard) => ({ warning: 1, error: 2 })[worstOf(shard)?.severity] ?? 0;
  const ofShard = (shard) => ({ color: colors[badness(shard)], label: worstOf(shard)?.code });
  const names = [shardMap.measures?.nan ? "no finding" : "no finding, but not read yet", "warning", "error"];
  const legend = names.map((name, at) => swatch("solid", name, colors[at]));
  return byBadness(shardMap, badness, ofShard, legend);
}

/** A value is null where nothing could be read, and a word of `odd` where it is no amount. */
function byMeasure(shardMap, palette, values, ramp, { zero, title, spell, odd = {} }) {
  const most = largest(values.filter(Number.isFinite));
  const badness = ({ id }) => (values[id] in odd ? Infinity : (values[id] ?? 1e-300));
  const ofShard = ({ id }) => {
    const value = values[id];
    if (value === null) return { color: palette.unknown, label: "not read" };
    if (value === 0) return { color: CALM, label: zero };
    return odd[value] ?? { color: onRamp(ramp, value / most), label: spell(value) };
  };
  const legend = [
    swatch("solid", zero, CALM),
    most > 0 && rampKey(ramp, `${title}: >0`, spell(most)),
    Object.entries(odd).map(([name, { color, label }]) => values.includes(name) && swatch("solid", label[0], color)),
    values.includes(null) && swatch("solid", "not read", palette.unknown),
  ];
  return byBadness(shardMap, badness, ofShard, legend);
}

const MEASURES = {
  nan: {
    zero: "finite",
    title: "NaN or infinite values",
    spell: (n) => `${grouped(n)} NaN/∞`,
    odd: { harmless: { color: HARMLESS, label: ["harmless ∞, as in a mask", "harmless ∞", "∞"] } },
  },
  diff: {
    zero: "equal",
    title: "largest difference",
    spell: (n) => `Δ ${brief(n)}`,
    odd: {
      nan: { color: NOT_A_NUMBER, label: ["NaN against a number", "NaN ≠ number", "NaN"] },
      inf: { color: FAULT_RAMP.at(-1), label: ["∞ against another value", "∞ ≠ number", "Δ ∞"] },
      bits: { color: FAULT_RAMP[2], label: ["other bits"] },
    },
  },
};

/** `color` is a mode's name, or the number of a mesh dimension. */
export function painter(shardMap, palette, color) {
  if (color === "bytes") return byBytes(shardMap);
  if (color === "findings") return byFindings(shardMap, palette);
  const values = shardMap.measures?.[color]?.values;
  const ramp = color === "diff" && shardMap.expectsDifferences ? AMOUNT_RAMP : FAULT_RAMP;
  if (values) return byMeasure(shardMap, palette, values, ramp, MEASURES[color]);
  if (color in MEASURES) return byRank({ ranks: [palette.unknown], unknown: palette.unknown });
  return shardMap.layout.mesh.axes[color] ? byAxis(shardMap, palette, color) : byRank(palette);
}

export function legendOf(shardMap, paint, rankLooks) {
  const { wording } = shardMap;
  const damaged = rankLooks.has("broken") || shardMap.shards.some((shard) => shard.damage?.severity === "error");
  return div(
    "legend",
    paint.legend,
    rankLooks.has("replica") && swatch("solid", `${wording.wrote} its shard`),
    rankLooks.has("replica") && swatch("replica", `replica, ${wording.heldUnsaved}`),
    rankLooks.has("absent") && swatch("absent", "no sign that it holds any"),
    damaged && swatch("damaged", "damaged"),
    shardMap.gaps.length > 0 && swatch("hole", "hole: no shard covers it"),
    shardMap.overlaps.length > 0 && swatch("overlap", "claimed by several shards"),
  );
}
