// The checkpoint viewer. Its host is a widget or an exported page, and has
//   catalog, select(changes), and kernel: null or {status, readValues(key, shard), scanFurther()}.

import { controlBar, heading, panelPager } from "./controls.js";
import { facts, findingNotice, rankCaption, rankCard, shardCaption, shardCard, valuesCard } from "./details.js";
import { div, fill, html, liveCaption, notice, onWidthChange, span, update, widgetRoot } from "./dom.js";
import { figure } from "./figure.js";
import { holdingsOf, linkedShardMap, litBy } from "./holdings.js";
import { catalogKeys, keyNamed } from "./keys.js";
import { masthead } from "./masthead.js";
import { meshDrawing, meshGuide } from "./mesh.js";
import { legendOf, painter } from "./paint.js";
import { PANELS_AT_ONCE, cutPoints, panelCount, panelOf, tensorDrawing, tensorGuide } from "./tensor.js";
import { keyTree } from "./tree.js";
import { counted, rankList } from "./words.js";

const FIGURE_HEIGHT = 300;
const HINT = "Hover or click a rank or a shard.";
const EVIDENCE_TONES = { recorded: "good", declared: "good", ambiguous: "warning", irregular: "warning" };

function evidenceNote({ evidence, note }) {
  const badge = html("span", { class: `dv-badge dv-${EVIDENCE_TONES[evidence] ?? "info"}` }, evidence);
  return div("evidence", badge, " ", note);
}

function emptiness({ shape, shards }) {
  if (shape.includes(0)) return div("faint", "This tensor has no elements.");
  const writers = shards.filter((shard) => shard.empty).map((shard) => shard.writer);
  if (!writers.length) return null;
  return div("faint", `Not drawn: ${counted(writers.length, "empty shard")}, of ${rankList(writers)}.`);
}

/** The two linked drawings, with everything that follows the hover and the choice. */
function tensorPane(keyData, host, { controls, figures, legend, caption, cards }) {
  const shardMap = linkedShardMap(keyData);
  const cuts = cutPoints(shardMap);
  const values = new Map();
  let [selection, mesh, tensor, drawn, firstPanel, isClosed] = [null, null, null, null, 0, false];
  const dims = () => selection.dims ?? shardMap.geometry.dims;
  const valuesKey = () => `${selection.shard} ${dims()}`;

  function light(hovered = null, words = null) {
    const { rank = null, shard = null } = hovered ?? selection;
    const lit = rank === null && shard === null ? null : litBy(shardMap, { rank, shard });
    mesh.light(lit?.ranks ?? null);
    tensor.light(lit?.shards ?? null);
    if (shardMap.shards[shard]) words ??= shardCaption(shardMap.shards[shard]);
    if (rank !== null) words ??= rankCaption(shardMap, rank);
    fill(caption, words ?? span("faint", HINT));
  }

  function linked(drawing, label, noun) {
    return figure(drawing, {
      label,
      noun,
      chosen: () => selection[noun],
      onHover: (cell) => light(cell && { [noun]: cell.id }, cell?.caption),
      onPick: (id) => host.select({ rank: null, shard: null, [noun]: id }),
    });
  }

  function turnTo(panel) {
    firstPanel = panel;
    draw();
  }

  function draw() {
    const width = Math.max(280, figures.clientWidth || 700);
    const stacked = width < 520;
    const paint = painter(shardMap, host.catalog.palette, selection.color);
    const view = { cuts, dims: dims(), firstPanel };
    const ranks = meshDrawing(shardMap, paint, stacked ? width : 0.48 * width, FIGURE_HEIGHT);
    const meshWidth = Math.max(ranks.width, 0.44 * width);
    const room = stacked ? width : width - meshWidth - 24;
    mesh = linked(ranks, "Device mesh", "rank");
    tensor = linked(tensorDrawing(shardMap, paint, view, room, FIGURE_HEIGHT + 10), "Shards", "shard");
    const pager = panelPager(firstPanel, panelCount(cuts, dims()), turnTo);
    figures.classList.toggle("dv-stacked", stacked);
    figures.style.gridTemplateColumns = stacked ? "" : `${meshWidth}px minmax(0, 1fr)`;
    update(
      figures,
      div("guides", div("overline", "Device mesh"), meshGuide(shardMap)),
      div("plate", mesh.node),
      div("guides", div("overline", "Tensor"), tensorGuide(shardMap, view)),
      div("plate", tensor.node, pager, emptiness(shardMap)),
    );
    fill(legend, legendOf(shardMap, paint, new Set(ranks.cells.map((cell) => cell.look))));
    light();
  }

  async function read() {
    const name = valuesKey();
    values.set(name, await host.kernel.readValues(selection.key, selection.shard));
    if (!isClosed) drawCards();
  }

  function drawCards() {
    const { rank } = selection;
    const [shard, known] = [shardMap.shards[selection.shard], values.get(valuesKey())];
    update(
      cards,
      rank !== null && rankCard(shardMap, host.catalog, rank, (id) => host.select({ shard: id })),
      shard && shardCard(shardMap, host.catalog, shard, host.kernel && read),
      shard && known && valuesCard(known),
    );
  }

  /** To the panel of the chosen shard or rank or, at first, of the fault. */
  function turnToChoice(before) {
    if (String(before?.dims) !== String(selection.dims)) firstPanel = 0;
    else if (before.rank === selection.rank && before.shard === selection.shard) return;
    const { shards, measures } = shardMap;
    const faulty = !before && (shards.find((one) => one.damage) ?? shards[measures?.[selection.color]?.worst]);
    const shard = shards[selection.shard] ?? holdingsOf(shardMap, selection.rank)[0]?.shard ?? faulty;
    const panel = shard && !shard.empty ? panelOf(cuts, dims(), shard) : firstPanel;
    firstPanel = panel - (panel % PANELS_AT_ONCE);
  }

  function show(next) {
    const before = selection;
    selection = next;
    turnToChoice(before);
    const look = [next.color, dims(), firstPanel].join();
    const problem = shardMap.measures?.[next.color]?.problem;
    const bar = controlBar(shardMap, next, dims(), host);
    update(controls, evidenceNote(shardMap.layout), bar, problem && notice("warning", problem));
    if (look === drawn) light();
    else draw();
    drawn = look;
    drawCards();
  }

  return { show, draw, close: () => (isClosed = true) };
}

/** An object, or a tensor that cannot be drawn. */
function plainPane(keyData, { controls, ...others }) {
  for (const part of Object.values(others)) update(part);
  update(
    controls,
    facts(keyData.facts ?? []),
    keyData.value !== undefined && html("pre", { class: "dv-value" }, keyData.value),
    keyData.notice && notice("info", keyData.notice),
  );
  return { show() {}, draw() {}, close() {} };
}

export function explorer(container, host) {
  const keys = catalogKeys(host.catalog);
  const [top, tree] = [masthead(host), keyTree(keys, host.catalog.omitted, host.select)];
  const [title, findings] = [div("heading"), div("findings")];
  const caption = liveCaption();
  const parts = { controls: div("bar"), figures: div("figures"), legend: div("bar"), caption, cards: div("cards") };
  const main = div("main", title, Object.values(parts), findings);
  const root = widgetRoot("explorer", top.node, div("body", tree.node, div("side", host.kernel?.status, main)));
  let [shown, pane] = [{}, null];
  container.append(root);

  function show({ selection, keyData, faults }) {
    const [isMarkedAnew, isNewKey] = [faults !== shown.faults, keyData !== shown.keyData];
    shown = { keyData, faults };
    if (isMarkedAnew) for (const key of keys.values()) key.marks = faults.marks[key.id];
    top.show(faults);
    tree.show(selection, isMarkedAnew);
    if (isMarkedAnew || isNewKey) update(title, heading(keys.get(selection.key), keyData, host.select));
    if (isNewKey) {
      pane?.close();
      pane = keyData.geometry ? tensorPane(keyData, host, parts) : plainPane(keyData, parts);
      fill(findings, (keyData.findings ?? []).map(findingNotice));
    }
    pane.show(selection);
  }

  const close = onWidthChange(root, () => {
    tree.reveal();
    pane?.draw();
  });
  return { show, close, keys, keyNamed: (text) => keyNamed(keys.values(), text) };
}
