// What is said about the rank or shard that is hovered or chosen.

import { div, html, notice, span } from "./dom.js";
import { coordinates, copiesOf, holdingsOf } from "./holdings.js";
import { button } from "./inputs.js";
import { SIGNED_RAMP, channels, onRamp, rampKey, rankColor, swatch } from "./paint.js";
import { brief, byteSize, counted, grouped, largest, rankList, regionText, shapeText, sum } from "./words.js";

const NOT_FINITE = "#000000";
const MOST_REGIONS = 3;

function regionsText(holdings) {
  const shown = holdings.slice(0, MOST_REGIONS).map(({ shard }) => regionText(shard));
  const more = holdings.length - shown.length;
  return shown.join(", ") + (more ? ` and ${grouped(more)} more` : "");
}

export function rankCaption(shardMap, rank) {
  const holdings = holdingsOf(shardMap, rank);
  const written = holdings.filter((holding) => holding.wrote);
  const damaged = written.filter(({ shard }) => shard.damage?.ranks.includes(rank));
  const harm = damaged.length ? ` Its copy of ${regionsText(damaged)} is damaged.` : "";
  if (written.length) return `Rank ${rank} wrote ${regionsText(written)}.${harm}`;
  if (!holdings.length) {
    return `Rank ${rank} ${shardMap.held.has(rank) ? "has an empty shard" : "wrote none of this tensor"}.`;
  }
  const writers = rankList(holdings.map(({ shard }) => shard.writer));
  return `Rank ${rank} presumably holds a replica of ${regionsText(holdings)}, which ${writers} wrote.`;
}

export function shardCaption(shard) {
  const { writers, damaged, sound, presumed } = copiesOf(shard);
  const held = presumed.length ? `, and presumably held but not saved by ${rankList(presumed)}` : "";
  const left = shard.damage?.severity === "error" ? "no file holds a sound copy" : `that of ${rankList(sound)} is sound`;
  const harm = damaged.length && !shard.empty ? ` The copy of ${rankList(damaged)} is damaged, and ${left}.` : "";
  return `${regionText(shard)} was written by ${rankList(writers)}${held}.${harm}`;
}

function card(name, ...children) {
  return html("div", { class: "dv-card", "data-name": name }, children);
}

export function facts(rows) {
  const pairs = rows.filter((row) => row && row[1] && row[1].length !== 0);
  return html("dl", {}, pairs.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

export function findingNotice({ severity, code, message, fix }) {
  return notice(severity, html("b", {}, code), " ", message, fix && div("faint", `Fix: ${fix}`));
}

export function outcomeNotice({ tone, headline, details, findings }) {
  const bounds = details.map((line) => div("faint", line));
  return [notice(tone, html("b", {}, headline), bounds), findings.map(findingNotice)];
}

export function rankCard(shardMap, catalog, rank, chooseShard) {
  const all = shardMap.held.get(rank) ?? [];
  const place = coordinates(shardMap, rank);
  const links = (wrote) => {
    const holdings = all.filter((holding) => holding.wrote === wrote);
    const link = ({ shard }) => button(regionText(shard), () => chooseShard(shard.id), { class: "dv-link" });
    const more = holdings.length > 8 && `and ${grouped(holdings.length - 8)} more `;
    const size = span("faint", byteSize(sum(holdings.map(({ shard }) => shard.nbytes))));
    return holdings.length > 0 && [holdings.slice(0, 8).map(link), more, size];
  };
  const [items, nbytes] = [catalog.rankItems[rank], catalog.rankBytes[rank]];
  return card(
    "rank",
    div("card-title", swatch("solid", `Rank ${rank}`, rankColor(catalog.palette, rank))),
    facts([
      ["place", place?.map((at, axis) => `${shardMap.layout.mesh.axes[axis].name}: ${at}`).join(", ")],
      ["wrote", links(true) || "nothing of this tensor"],
      ["presumably held", links(false)],
      items !== undefined && ["all keys", `${byteSize(nbytes)} in ${counted(items, "item")}`],
    ]),
  );
}

function placeFacts({ hasFiles }, places, id) {
  if (!hasFiles) return [["file", "none: this is a state dict"]];
  if (!places) return [["file", span("faint", "left out, to keep this page small")]];
  const file = places.names[places.file[id]];
  if (file === undefined) return [["file", "none: the metadata has no entry for it"]];
  return [["file", file], ["stored as", `${counted(places.length[id], "byte")} at offset ${grouped(places.offset[id])}`]];
}

export function shardCard(shardMap, catalog, shard, onRead) {
  const { writers, damaged, presumed } = copiesOf(shard);
  const read = onRead && !shard.empty && button("Read values", onRead, { "aria-label": "Read values" });
  return card(
    "shard",
    div("card-title", `Shard ${shard.id}`, span("code", regionText(shard)), read),
    facts([
      ["offsets", `(${shard.offsets.join(", ")})`],
      ["sizes", `${shapeText(shard.sizes)}, ${byteSize(shard.nbytes)}`],
      ["written by", rankList(writers)],
      ["damaged on", damaged.length > 0 && rankList(damaged)],
      ["presumed on", presumed.length > 0 && `${rankList(presumed)}, with no copy saved`],
      ...placeFacts(catalog, shardMap.places, shard.id),
    ]),
    shard.damage && findingNotice(shard.damage),
  );
}

function heatMap({ rows, columns, cells }, reach) {
  const canvas = html("canvas", {
    width: columns,
    height: rows,
    class: "dv-heat",
    role: "img",
    "aria-label": "Heat map of the values",
  });
  const image = new ImageData(columns, rows);
  cells.forEach((value, at) => {
    const color = value === null ? NOT_FINITE : onRamp(SIGNED_RAMP, 0.5 + value / (reach || 1) / 2);
    image.data.set([...channels(color), 255], 4 * at);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  canvas.style.height = `${Math.min(130, Math.max(28, (220 * rows) / columns))}px`;
  return canvas;
}

/** A shard's statistics and heat map, or the reason why there are none. */
export function valuesCard(values) {
  if (values.error) return card("values", notice("error", values.error));
  const { heat } = values;
  const reach = largest(heat.cells.map(Math.abs));
  const legend = div(
    "legend",
    rampKey(SIGNED_RAMP, brief(-reach), brief(reach)),
    heat.cells.includes(null) && swatch("solid", "NaN or ∞", NOT_FINITE),
  );
  const picture = div("picture", heatMap(heat, reach), legend, div("faint", heat.note));
  return card("values", div("values", facts(values.stats), picture));
}
