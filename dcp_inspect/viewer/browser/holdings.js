// @ts-nocheck
// Look-ups in a tensor's data as payload.py sends it: from ranks to shards, and back.

import { wordingFor } from "./provenance.js";
import { product, range } from "./words.js";

function unpackedBoxes({ count, offsets, sizes }, ndim) {
  return range(count).map((row) => ({
    offsets: offsets.slice(row * ndim, (row + 1) * ndim),
    sizes: sizes.slice(row * ndim, (row + 1) * ndim),
  }));
}

export function linkedShardMap(shardMap, provenance) {
  const { geometry, layout } = shardMap;
  const ndim = geometry.shape.length;
  const shards = unpackedBoxes(geometry.boxes, ndim).map((box, id) => ({
    ...box,
    id,
    nbytes: product(box.sizes) * shardMap.itemSize,
    empty: box.sizes.includes(0),
    writer: geometry.writers[id],
    damage: shardMap.damage?.[id],
    findings: shardMap.shardFindings?.[id] ?? [],
    holders: [],
  }));
  const held = new Map();
  layout.holders.ranks.forEach((rank, row) => {
    const shard = shards[layout.holders.boxes[row]];
    const holding = { rank, shard, wrote: Boolean(layout.holders.wrote[row]) };
    if (!held.has(rank)) held.set(rank, []);
    if (shard) {
      held.get(rank).push(holding);
      shard.holders.push(holding);
    }
  });
  return {
    ...shardMap,
    shape: geometry.shape,
    isImagined: provenance !== "written",
    wording: wordingFor(provenance),
    shards,
    held,
    gaps: unpackedBoxes(geometry.gaps, ndim),
    overlaps: unpackedBoxes(geometry.overlaps, ndim),
    positions: new Map(layout.mesh.ranks.map((rank, position) => [rank, position])),
  };
}

/** A rank's place along each mesh dimension, or null if it is in no mesh. */
export function coordinates(shardMap, rank) {
  let position = shardMap.positions.get(rank);
  if (position === undefined) return null;
  const place = [];
  for (const { size } of shardMap.layout.mesh.axes.toReversed()) {
    place.unshift(position % size);
    position = Math.floor(position / size);
  }
  return place;
}

export function holdingsOf(shardMap, rank) {
  return (shardMap.held.get(rank) ?? []).filter(({ shard }) => !shard.empty);
}

/** The ranks that stored a sound copy, those whose copy is damaged, and those presumed to hold one. */
export function copiesOf({ holders, writer, damage }) {
  const ranks = (wrote) => holders.filter((one) => one.wrote === wrote).map((one) => one.rank);
  const writers = ranks(true).length ? ranks(true) : [writer];
  const damaged = damage?.ranks ?? [];
  return { writers, damaged, sound: writers.filter((rank) => !damaged.includes(rank)), presumed: ranks(false) };
}

/** Where each copy of a shard is stored. A shard with several copies has one for each rank. */
export function storedCopies({ places }, shard) {
  const rows = places.shard ? range(places.shard.length).filter((row) => places.shard[row] === shard.id) : [shard.id];
  const copies = rows.map((row) => ({
    rank: places.rank?.[row] ?? shard.writer,
    file: places.names[places.file[row]],
    offset: places.offset[row],
    length: places.length[row],
  }));
  return copies.sort((a, b) => a.rank - b.rank);
}

/** What a chosen rank or shard lights up: maps from ids to "strong", "replica" or "related". */
export function litBy(shardMap, { rank = null, shard = null }) {
  const ranks = new Map();
  const shards = new Map();
  for (const holding of holdingsOf(shardMap, rank)) {
    shards.set(holding.shard.id, holding.wrote ? "strong" : "replica");
    for (const peer of holding.shard.holders) ranks.set(peer.rank, "related");
  }
  if (shardMap.shards[shard]) {
    shards.set(shard, "strong");
    for (const one of shardMap.shards[shard].holders) {
      ranks.set(one.rank, one.wrote ? "strong" : "replica");
    }
  }
  if (rank !== null) ranks.set(rank, "strong");
  return { ranks, shards };
}
