// @ts-nocheck
// What is said about the rank or shard that is hovered or chosen.

import { div, html, notice, span } from "./dom.js";
import { coordinates, copiesOf, holdingsOf, storedCopies } from "./holdings.js";
import { button } from "./inputs.js";
import { SIGNED_RAMP, channels, onRamp, rampKey, rankColor, swatch } from "./paint.js";
import { brief, byteSize, counted, grouped, largest, rankList, regionText, shapeText, sum } from "./words.js";

const NOT_FINITE = "#000000";
const MOST_REGIONS = 3;
const MOST_LINKS = 8;

function regionsText(holdings) {
  const shown = holdings.slice(0, MOST_REGIONS).map(({ shard }) => regionText(shard));
  const more = holdings.length - shown.length;
  return shown.join(", ") + (more ? ` and ${grouped(more)} more` : "");
}

export function rankCaption(shardMap, rank) {
  const { wrote, holdsReplica } = shardMap.wording;
  const holdings = holdingsOf(shardMap, rank);
  const written = holdings.filter((holding) => holding.wrote);
  const damaged = written.filter(({ shard }) => shard.damage?.ranks.includes(rank));
  const harm = damaged.length ? ` Its copy of ${regionsText(damaged)} is damaged.` : "";
  if (written.length) return `Rank ${rank} ${wrote} ${regionsText(written)}.${harm}`;
  if (!holdings.length) {
    return `Rank ${rank} ${shardMap.held.has(rank) ? "has an empty shard" : `${wrote} none of this tensor`}.`;
  }
  const writers = rankList(holdings.map(({ shard }) => shard.writer));
  return `Rank ${rank} ${holdsReplica} a replica of ${regionsText(holdings)}, which ${writers} ${wrote}.`;
}

export function shardCaption({ wording, isImagined }, shard) {
  const { writers, damaged, sound, presumed } = copiesOf(shard);
  const held = presumed.length ? `, and ${wording.heldUnsaved} by ${rankList(presumed)}` : "";
  const left = shard.damage?.severity === "error" ? "no file holds a sound copy" : `that of ${rankList(sound)} is sound`;
  const cause = isImagined ? " What it is made from is damaged." : ` The copy of ${rankList(damaged)} is damaged, and ${left}.`;
  const harm = damaged.length && !shard.empty ? cause : "";
  return `${regionText(shard)} ${wording.wasWritten} by ${rankList(writers)}${held}.${harm}`;
}

/** Who holds a typed index, with a link to each of its shards. */
export function locationNotice({ wording }, box, shards, chooseShard) {
  if (!shards.length) return notice("error", `No shard covers ${regionText(box)}.`);
  const copies = shards.map(copiesOf);
  const replicas = copies.flatMap(({ presumed }) => presumed);
  const held = replicas.length ? `, and ${wording.heldUnsaved} by ${rankList(replicas)}` : "";
  const writers = rankList(copies.flatMap((one) => one.writers));
  const links = shardLinks(shards, chooseShard);
  return notice("info", `${regionText(box)} ${wording.wasWritten} by ${writers}${held}. It is in `, links);
}

function shardLinks(shards, chooseShard) {
  const link = (shard) => button(regionText(shard), () => chooseShard(shard.id), { class: "dv-link" });
  const more = shards.length > MOST_LINKS && `and ${grouped(shards.length - MOST_LINKS)} more, lit up in the drawing `;
  return [shards.slice(0, MOST_LINKS).map(link), more];
}

function card(name, ...children) {
  return html("div", { class: "dv-card", "data-name": name }, children);
}

export function facts(rows) {
  const pairs = rows.filter((row) => row && row[1] && row[1].length !== 0);
  return html("dl", {}, pairs.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

/** With `openKey`, a finding about a key links to it. */
export function findingNotice({ severity, code, message, fix, key }, openKey) {
  const link = openKey && key !== undefined && button("Show this key", () => openKey(key), { class: "dv-link" });
  return notice(severity, html("b", {}, code), " ", message, " ", link, fix && div("faint", `Fix: ${fix}`));
}

export function outcomeNotice({ tone, headline, details, findings }, openKey) {
  const bounds = details.map((line) => div("faint", line));
  return [notice(tone, html("b", {}, headline), bounds), findings.map((finding) => findingNotice(finding, openKey))];
}

export function rankCard(shardMap, catalog, rank, chooseShard) {
  const { wording, places } = shardMap;
  const all = shardMap.held.get(rank) ?? [];
  const place = coordinates(shardMap, rank);
  const shardsOf = (wrote) => all.filter((holding) => holding.wrote === wrote).map(({ shard }) => shard);
  const links = (shards) => {
    const size = span("faint", byteSize(sum(shards.map((shard) => shard.nbytes))));
    return shards.length > 0 && [shardLinks(shards, chooseShard), size];
  };
  const copies = places ? shardsOf(true).slice(0, MOST_LINKS).flatMap((shard) => storedCopies(shardMap, shard)) : [];
  const files = new Set(copies.filter((copy) => copy.rank === rank && copy.file).map((copy) => copy.file));
  const [items, nbytes] = [catalog.rankItems[rank], catalog.rankBytes[rank]];
  return card(
    "rank",
    div("card-title", swatch("solid", `Rank ${rank}`, rankColor(catalog.palette, rank))),
    facts([
      ["place", place?.map((at, axis) => `${shardMap.layout.mesh.axes[axis].name}: ${at}`).join(", ")],
      [wording.wrote, links(shardsOf(true)) || "nothing of this tensor"],
      ["file", [...files].join(", ")],
      [wording.heldReplica, links(shardsOf(false))],
      items !== undefined && ["all keys", `${byteSize(nbytes)} in ${counted(items, "item")}`],
    ]),
  );
}

function placeFacts(shardMap, shard) {
  if (shardMap.wording.noFile) return [["file", shardMap.wording.noFile]];
  if (!shardMap.places) return [["file", span("faint", "left out, to keep this page small")]];
  const copies = storedCopies(shardMap, shard);
  const bytesOf = ({ length, offset }) => `${counted(length, "byte")} at offset ${grouped(offset)}`;
  if (copies.length > 1) {
    const line = (copy) => div("copy", copy.file ?? "no file", " ", span("faint", bytesOf(copy)));
    return [["files", div("copies", copies.map(line))]];
  }
  if (copies[0].file === undefined) return [["file", "none: the metadata has no entry for it"]];
  return [["file", copies[0].file], ["stored as", bytesOf(copies[0])]];
}

export function shardCard(shardMap, shard, onRead) {
  const { writers, damaged, presumed } = copiesOf(shard);
  const { wording, isImagined } = shardMap;
  const read = onRead && !shard.empty && button("Read values", onRead, { "aria-label": "Read values" });
  const message = "This shard is among those affected. The key's findings, below, tell more.";
  return card(
    "shard",
    div("card-title", `Shard ${shard.id}`, span("code", regionText(shard)), read),
    facts([
      ["offsets", `(${shard.offsets.join(", ")})`],
      ["sizes", `${shapeText(shard.sizes)}, ${byteSize(shard.nbytes)}`],
      [wording.writtenBy, rankList(writers)],
      ["damaged on", damaged.length > 0 && !isImagined && rankList(damaged)],
      [wording.replicaOn, presumed.length > 0 && `${rankList(presumed)}, with no copy saved`],
      ...placeFacts(shardMap, shard),
    ]),
    shard.damage && findingNotice(shard.damage),
    shard.findings.map((finding) => findingNotice({ ...finding, message })),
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
