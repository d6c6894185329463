// @ts-nocheck
// The device mesh: a grid for each facet, with long dimensions wrapped into tiles that fit.

import { div, span } from "./dom.js";
import { fitted, textWidth, tick } from "./figure.js";
import { holdingsOf } from "./holdings.js";
import { range } from "./words.js";

const CELL_SIZES = [72, 68, 64, 56, 48, 42, 36, 30, 26, 22, 18, 15, 12, 10, 8, 6, 5, 4, 3, 2, 1];

function wrappedLength(length, room) {
  return length <= room ? length : 2 ** Math.floor(Math.log2(Math.max(room, 1)));
}

function tiling({ grid: [facets, rows, columns], rowAxis, cells }, size, width, height) {
  const marked = size >= 8 || facets * Math.ceil(rows / 32) <= 8;
  const indexed = marked && rowAxis !== null;
  // Where one long row was wrapped and its cells have no room for numbers, rows name their first.
  const numbered = rowAxis === null && size < 22;
  const left = indexed || numbered ? textWidth(String(indexed ? rows : cells.length)) + 6 : 0;
  const top = (marked && facets > 1 ? 14 : 0) + (indexed ? 14 : 0);
  const gap = marked ? 12 : 3;
  const across = wrappedLength(columns, (width - left) / size);
  const down = wrappedLength(rows, (height - top) / size);
  const [bands, strips] = [Math.ceil(rows / down), Math.ceil(columns / across)];
  const count = facets * bands * strips;
  // A lone tile widens its cells into the room that is left, which their labels can use.
  const wide = count > 1 ? size : Math.min(1.7 * size, Math.floor((width - left) / across));
  const [stepX, stepY] = [left + across * wide + gap, top + down * size + gap];
  const perRow = wrappedLength(count, Math.floor((width + gap) / stepX));
  const extent = { width: perRow * stepX - gap, height: Math.ceil(count / perRow) * stepY - gap };
  const fits = extent.height <= height && (size <= 22 || bands * strips === 1);
  const steps = { left, top, stepX, stepY, perRow, count, bands, strips };
  return { size, wide, marked, indexed, numbered, across, down, fits, ...steps, ...extent };
}

function rankCell(shardMap, paint, rank) {
  const holdings = holdingsOf(shardMap, rank);
  const name = [String(rank)];
  if (!holdings.length) {
    const lines = shardMap.held.has(rank) ? [name, ["empty"]] : [name];
    return { look: "absent", lines };
  }
  const { color, label } = paint.ofRank(rank);
  const written = holdings.filter((holding) => holding.wrote);
  if (!written.length) {
    const { shard } = holdings[0];
    const like = `= ${shard.writer}`;
    const spellings = shardMap.isImagined ? [`replica of ${shard.writer}`, like] : [`presumably ${like}`, `${like}?`];
    const tint = paint.tintsReplicas ? paint.ofShard(shard).color : color;
    return { color: tint, look: "replica", lines: [name, shard.writer < 0 ? [] : spellings] };
  }
  const damaged = written.some(({ shard }) => shard.damage?.ranks.includes(rank));
  const lines = [name, [label ?? []].flat()];
  return { color, look: damaged ? "broken" : "solid", hatch: damaged ? "damage" : null, lines };
}

function tileMarks(mesh, plan, { x, y, facet, rows, columns }) {
  const { size, wide } = plan;
  const marks = [];
  if (plan.marked && mesh.facets.length > 1) {
    const caption = fitted(mesh.facets[facet], plan.stepX - 4);
    marks.push(tick(x - plan.left, y - plan.top + 6, caption, "start"));
  }
  if (!plan.indexed && !plan.numbered) return marks;
  const every = (room, cell) => 2 ** Math.max(0, Math.ceil(Math.log2(room / cell)));
  const [rowStep, columnStep] = [every(14, size), every(textWidth(`${columns.at(-1)}`) + 6, wide)];
  rows.forEach((row, at) => {
    const name = plan.indexed ? row : mesh.cells[row * mesh.grid[2] + columns[0]];
    if (at % rowStep === 0 && name >= 0) marks.push(tick(x - 4, y + (at + 0.5) * size, `${name}`, "end"));
  });
  if (!plan.indexed) return marks;
  columns.forEach((column, at) => {
    if (at % columnStep === 0) marks.push(tick(x + (at + 0.5) * wide, y - 7, String(column)));
  });
  return marks;
}

export function meshDrawing(shardMap, paint, width, height) {
  const { mesh } = shardMap.layout;
  const [, rowCount, columnCount] = mesh.grid;
  if (!mesh.cells.length) return { width: 1, height: 1, cells: [], decor: [] };
  const plans = CELL_SIZES.map((size) => tiling(mesh, size, width - 8, height));
  const plan = plans.find((one) => one.fits) ?? plans.at(-1);
  const part = (start, length, end) => range(Math.min(length, end - start)).map((n) => start + n);
  const [cells, decor] = [[], []];
  for (const tile of range(plan.count)) {
    const facet = Math.floor(tile / (plan.bands * plan.strips));
    const rows = part((Math.floor(tile / plan.strips) % plan.bands) * plan.down, plan.down, rowCount);
    const columns = part((tile % plan.strips) * plan.across, plan.across, columnCount);
    const x = 2 + (tile % plan.perRow) * plan.stepX + plan.left;
    const y = 2 + Math.floor(tile / plan.perRow) * plan.stepY + plan.top;
    decor.push(tileMarks(mesh, plan, { x, y, facet, rows, columns }));
    rows.forEach((row, down) =>
      columns.forEach((column, across) => {
        const id = mesh.cells[(facet * rowCount + row) * columnCount + column];
        const box = { x: x + across * plan.wide, y: y + down * plan.size, w: plan.wide, h: plan.size };
        if (id >= 0) cells.push({ id, ...box, ...rankCell(shardMap, paint, id) });
      }),
    );
  }
  return { width: plan.width + 8, height: plan.height + 4, cells, decor };
}

export function guideLine(symbol, name, size, effect, detail = null) {
  const more = detail && span("faint", detail);
  return div("guide", span("arrow", symbol), span("axis", name), span("size", size), effect, " ", more);
}

function axisEffect({ placement, dim }) {
  if (placement === null) return "not spanned by this tensor";
  return dim === null ? "replicates" : `splits dim ${dim}`;
}

/** One line for each mesh dimension: which way it runs, and what it does to the tensor. */
export function meshGuide(shardMap) {
  const { axes, rowAxis, columnAxis, cells } = shardMap.layout.mesh;
  if (!axes.length) {
    const why = cells.length ? "No mesh is known, so ranks are in order." : "The files name no ranks.";
    return div("guide", span("faint", why));
  }
  return axes.map((axis, at) => {
    const symbol = at === rowAxis ? "↓" : at === columnAxis ? "→" : axis.size > 1 ? "▦" : "·";
    return guideLine(symbol, axis.name, String(axis.size), axisEffect(axis), axis.placement);
  });
}
