// @ts-nocheck
// The checkpoint viewer. Its host is a widget or an exported page, and has
//   catalog, select(changes), and kernel: null or {status, readValues(key, shard), scanFurther()}.

import { casualtyList } from "./casualties.js";
import { controlBar, heading, panelPager } from "./controls.js";
import { facts, findingNotice, locationNotice, rankCaption, rankCard, shardCaption, shardCard, valuesCard } from "./details.js";
import { WIDTH_BEFORE_LAYOUT, div, fill, html, liveCaption, notice, onWidthChange, span, update, widgetRoot } from "./dom.js";
import { figure } from "./figure.js";
import { holdingsOf, linkedShardMap, litBy } from "./holdings.js";
import { catalogKeys, keyNamed } from "./keys.js";
import { parsedIndex, shardsMeeting } from "./locate.js";
import { masthead } from "./masthead.js";
import { meshDrawing, meshGuide } from "./mesh.js";
import { legendOf, painter } from "./paint.js";
import { PANELS_AT_ONCE, cutPoints, panelCount, panelOf, tensorDrawing, tensorGuide } from "./tensor.js";
import { keyTree } from "./tree.js";
import { counted, rankList, regionText } from "./words.js";

const FIGURE_HEIGHT = 300;
const HINT = "Hover or click a rank or a shard.";
const EVIDENCE_TONES = { recorded: "good", declared: "good", irregular: "warning" };

/** An ambiguous layout is a warning only if its candidates disagree about who held what. */
function evidenceNote({ layout: { evidence, note, isInDoubt }, wording, isImagined }) {
  const tone = isImagined ? "info" : isInDoubt ? "warning" : (EVIDENCE_TONES[evidence] ?? "info");
  return div("evidence", html("span", { class: `dv-badge dv-${tone}` }, evidence), " ", wording.note ?? note);
}

function emptiness({ shape, shards }) {
  if (shape.includes(0)) return div("faint", "This tensor has no elements.");
  const writers = shards.filter((shard) => shard.empty).map((shard) => shard.writer);
  if (!writers.length) return null;
  return div("faint", `Not drawn: ${counted(writers.length, "empty shard")}, of ${rankList(writers)}.`);
}

/**
 * The two linked drawings, with everything that follows the hover and the choice. A pane is made anew
 * when more becomes known about its key, so `memory` keeps the values that were read and the typed index.
 */
function tensorPane(keyData, host, { controls, figures, legend, caption, cards }, memory) {
  const shardMap = linkedShardMap(keyData, host.catalog.provenance);
  const cuts = cutPoints(shardMap);
  let [selection, mesh, tensor, drawn, drawnWidth, firstPanel, rankProblem] = [null, null, null, null, 0, 0, null];
  const chooseShard = (id) => host.select({ shard: id });
  // While it is empty, `figures` is hidden and has no width of its own.
  const availableWidth = () => Math.max(180, figures.parentElement.clientWidth || WIDTH_BEFORE_LAYOUT);
  const dims = () => selection.dims ?? shardMap.geometry.dims;
  const valuesKey = () => `${selection.shard} ${dims()}`;

  function light(hovered = null, words = null) {
    const { rank = null, shard = null } = hovered ?? selection;
    const lit = rank === null && shard === null ? litByIndex() : litBy(shardMap, { rank, shard });
    mesh.light(lit?.ranks ?? null);
    tensor.light(lit?.shards ?? null);
    if (shardMap.shards[shard]) words ??= shardCaption(shardMap, shardMap.shards[shard]);
    if (rank !== null) words ??= rankCaption(shardMap, rank);
    fill(caption, words ?? span("faint", HINT));
  }

  /** The box of the typed index and its shards, or its problem. Null if none is typed. */
  function located() {
    if (!memory.index.trim()) return null;
    const { box, problem } = parsedIndex(memory.index, shardMap.shape);
    return { box, problem, shards: box ? shardsMeeting(shardMap.shards, box) : [] };
  }

  function litByIndex() {
    const parts = (located()?.shards ?? []).map(({ id }) => litBy(shardMap, { shard: id }));
    if (!parts.length) return null;
    return { ranks: new Map(parts.flatMap(({ ranks }) => [...ranks])), shards: new Map(parts.flatMap(({ shards }) => [...shards])) };
  }

  function findIndex(text) {
    [memory.index, rankProblem] = [text, null];
    const shards = located()?.shards ?? [];
    if (shards.length) firstPanel = firstPanelWith(shards[0]);
    return host.select({ rank: null, shard: shards.length === 1 ? shards[0].id : null });
  }

  function findRank(text) {
    const ranks = shardMap.layout.mesh.cells.filter((rank) => rank >= 0);
    const rank = text.trim() === "" ? null : Number(text);
    const isKnown = rank === null || ranks.includes(rank);
    rankProblem = isKnown ? null : `There is no rank '${text.trim()}': this mesh has ${rankList(ranks)}.`;
    return isKnown ? host.select({ rank, shard: null }) : drawControls();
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
    const width = (drawnWidth = availableWidth());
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
    memory.values.set(name, await host.kernel.readValues(selection.key, selection.shard));
    memory.onRead();
  }

  function drawCards() {
    const { rank } = selection;
    const [shard, known] = [shardMap.shards[selection.shard], memory.values.get(valuesKey())];
    update(
      cards,
      rank !== null && rankCard(shardMap, host.catalog, rank, chooseShard),
      shard && shardCard(shardMap, shard, host.catalog.provenance !== "simulated" && host.kernel && read),
      shard && known && valuesCard(known),
    );
  }

  function drawControls() {
    const found = located();
    const bar = controlBar(shardMap, selection, dims(), host, { index: memory.index, findIndex, findRank });
    const problems = [rankProblem, found?.problem].filter(Boolean).map((text) => notice("error", text));
    const answer = found?.box && locationNotice(shardMap, found.box, found.shards, chooseShard);
    const unread = shardMap.measures?.[selection.color]?.problem;
    const answers = html("div", { class: "dv-answers", "aria-live": "polite" }, problems, answer);
    update(controls, evidenceNote(shardMap), bar, answers, unread && notice("warning", unread));
  }

  function firstPanelWith(shard) {
    const panel = panelOf(cuts, dims(), shard);
    return panel - (panel % PANELS_AT_ONCE);
  }

  /** To the panel of the chosen shard or rank or, at first, of the fault. */
  function turnToChoice(before) {
    if (String(before?.dims) !== String(selection.dims)) firstPanel = 0;
    else if (before.rank === selection.rank && before.shard === selection.shard) return;
    const { shards, measures } = shardMap;
    const faulty = !before && (shards.find((one) => one.damage || one.findings.length) ?? shards[measures?.[selection.color]?.worst]);
    const shard = shards[selection.shard] ?? holdingsOf(shardMap, selection.rank)[0]?.shard ?? faulty;
    if (shard && !shard.empty) firstPanel = firstPanelWith(shard);
  }

  function show(next) {
    const before = selection;
    selection = next;
    turnToChoice(before);
    const look = [next.color, dims(), firstPanel].join();
    if (before?.rank !== next.rank) rankProblem = null;
    drawControls();
    if (look === drawn) light();
    else draw();
    drawn = look;
    drawCards();
  }

  const shardWith = (region) => shardMap.shards.find((shard) => regionText(shard) === region);
  return { show, drawCards, shardWith, fit: () => availableWidth() !== drawnWidth && draw() };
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
  return { show() {}, drawCards() {}, shardWith() {}, fit() {} };
}

export function explorer(container, host) {
  const keys = catalogKeys(host.catalog);
  const [top, tree] = [masthead(host, open), keyTree(keys, host.catalog.omitted, host.select)];
  const [title, findings] = [div("heading"), div("findings")];
  const caption = liveCaption();
  const parts = { controls: div("bar"), figures: div("figures"), legend: div("bar"), caption, cards: div("cards") };
  const main = div("main", title, Object.values(parts), findings);
  const root = widgetRoot("explorer", top.node, div("body", tree.node, div("side", host.kernel?.status, main)));
  let [shown, pane, memory] = [{}, null, null];
  container.append(root);

  async function open(key, region = null) {
    await host.select({ key, shard: null });
    const shard = pane.shardWith(region);
    if (shard) await host.select({ rank: null, shard: shard.id });
    (parts.figures.childElementCount ? parts.figures : main).scrollIntoView({ block: "nearest" });
  }

  function show({ selection, keyData, faults }) {
    const [isMarkedAnew, isNewKey] = [faults !== shown.faults, keyData !== shown.keyData];
    if (!memory || selection.key !== shown.key) memory = { values: new Map(), index: "", onRead: () => pane.drawCards() };
    shown = { key: selection.key, keyData, faults };
    if (isMarkedAnew) for (const key of keys.values()) key.marks = faults.marks[key.id];
    top.show(faults);
    tree.show(selection, isMarkedAnew);
    if (isMarkedAnew || isNewKey) update(title, heading(keys.get(selection.key), keyData, host.select));
    if (isNewKey) pane = keyData.geometry ? tensorPane(keyData, host, parts, memory) : plainPane(keyData, parts);
    if (isMarkedAnew || isNewKey) {
      const casualties = faults.marks[selection.key]?.includes("error") && casualtyList(faults.casualties, open);
      update(findings, (keyData.findings ?? []).map((finding) => findingNotice(finding)), casualties);
    }
    pane.show(selection);
  }

  const close = onWidthChange(root, () => {
    if (!pane) return; // nothing has been shown yet
    tree.reveal();
    pane.fit();
  });
  return { show, close, keys, keyNamed: (text) => keyNamed(keys.values(), text) };
}
