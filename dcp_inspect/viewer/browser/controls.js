// @ts-nocheck
// The chosen key's heading, and the controls below it.

import { div, html, span } from "./dom.js";
import { button, choice, entry, field } from "./inputs.js";
import { MARKS, marksOf, nearestKey } from "./keys.js";
import { PANELS_AT_ONCE } from "./tensor.js";
import { ascending, grouped, groupsOf, largest, range } from "./words.js";

/** The key, with a drop-down for each number in which its folded siblings differ. */
function keyName(key, select) {
  const siblings = key.fold.keys;
  return key.fold.pieces.map((piece, slot) => {
    if (slot === key.numbers.length) return piece;
    const numbers = ascending(siblings.map((other) => other.numbers[slot]));
    if (numbers.length === 1) return `${piece}${numbers[0]}`;
    const alike = groupsOf(siblings, (other) => other.numbers[slot]);
    const choose = (number) => select({ key: nearestKey(alike.get(number), key).id });
    const marked = (number) => [number, MARKS[marksOf(alike.get(number))[0]]?.symbol ?? []].flat().join(" ");
    const options = numbers.map((number) => [number, marked(number)]);
    return [piece, choice(`Number ${slot + 1} in the key`, options, key.numbers[slot], choose)];
  });
}

export function heading(key, keyData, select) {
  const name = key ? keyName(key, select) : keyData.name;
  return [
    html("div", { class: "dv-title", "data-key": key?.text ?? keyData.name }, name),
    div("faint", keyData.summary),
  ];
}

function colorControl(shardMap, { color }, { needs }, select) {
  const axes = shardMap.layout.mesh.axes.map(({ name }, axis) => [axis, name]);
  const measure = (id, text) => (needs[id] ? [id, `${text} (needs ${needs[id]})`, true] : [id, text]);
  const options = [
    ["rank", "rank"],
    ...axes,
    ["bytes", "bytes"],
    ["findings", "findings"],
    measure("nan", "NaN and ∞"),
    measure("diff", "difference"),
  ];
  return field("colour by", choice("Colour by", options, color, (to) => select({ color: to })));
}

function dimsControl(shardMap, dims, select) {
  if (shardMap.shape.length < 3) return null;
  const options = range(shardMap.shape.length).map((dim) => [dim, `dim ${dim}`]);
  const [down, across] = dims.length === 2 ? dims : [null, dims[0]];
  const show = (...both) => select({ dims: both.filter((dim) => dim !== null) });
  const other = (dim) => down ?? (dim + 1) % shardMap.shape.length;
  const downward = (dim) => show(dim, dim === across ? other(dim) : across);
  const sideways = (dim) => show(dim === down ? across : down, dim);
  return [
    field("↓", choice("Dimension down", [...options, [null, "none"]], down, downward)),
    field("→", choice("Dimension across", options, across, sideways)),
  ];
}

function candidateControl(shardMap, { candidate }, select) {
  const { labels, count } = shardMap.candidates;
  if (count < 2 || shardMap.layout.mesh.cells.length < 2) return null; // they would all look alike
  const options = labels.map(([number, label]) => [number, `${number}: ${label}`]);
  if (count > labels.length) options.push([-1, `and ${grouped(count - labels.length)} more`, true]);
  const menu = choice("Candidate layout", options, candidate, (to) => select({ candidate: to }));
  return field(`${grouped(count)} candidates`, menu);
}

function meshControl({ mesh }, select) {
  const attributes = { placeholder: "e.g. dp=4,tp=2", size: 14, title: "Type your mesh and press Enter" };
  return field("your mesh", entry("Your mesh", mesh ?? "", (to) => select({ mesh: to }), attributes));
}

function searchControls(shardMap, { rank }, { index, findRank, findIndex }) {
  const { cells } = shardMap.layout.mesh;
  const ranks = { inputmode: "numeric", size: 6, title: `From 0 to ${largest(cells)}` };
  const indices = { placeholder: "row, e.g. 12", size: 11, title: "Type a row, or an index such as 12, 0:8, and press Enter" };
  return [
    cells.length > 64 && field("rank", entry("Rank", rank ?? "", findRank, ranks)),
    shardMap.shards.length > 1 && field("who holds", entry("Index to find", index, findIndex, indices)),
  ];
}

/** `finder` has the typed `index`, and what to call with a typed rank or index. */
export function controlBar(shardMap, selection, dims, host, finder) {
  const { select } = host;
  return div(
    "controls",
    colorControl(shardMap, selection, host.catalog, select),
    dimsControl(shardMap, dims, select),
    searchControls(shardMap, selection, finder),
    candidateControl(shardMap, selection, select),
    host.kernel && meshControl(selection, select),
  );
}

export function panelPager(first, count, turnTo) {
  if (count <= PANELS_AT_ONCE) return null;
  const last = Math.min(count, first + PANELS_AT_ONCE);
  const turn = (symbol, label, to, disabled) =>
    button(symbol, () => turnTo(to), { "aria-label": label, disabled });
  return div(
    "controls",
    turn("‹", "Earlier panels", first - PANELS_AT_ONCE, first === 0),
    span("faint", `panels ${first + 1}–${last} of ${grouped(count)}`),
    turn("›", "Later panels", last, last === count),
  );
}
