// The checkpoint viewer. Its host is a kernel or an exported page, and has
//   catalog, hasKernel, select(changes), and readValues(key, shard) if there is a kernel.

import { controlBar, heading, panelPager } from "./controls.js";
import { facts, findingNotice, outcomeNotice, rankCaption, rankCard, shardCaption, shardCard, valuesCard } from "./details.js";
import { button, div, fill, html, keepingFocus, notice, onWidthChange, span, widgetRoot } from "./dom.js";
import { figure } from "./figure.js";
import { meshDrawing, meshGuide } from "./mesh.js";
import { legendOf, painter } from "./paint.js";
import { holdingsOf, linkedShardMap, litBy } from "./holdings.js";
import { PANELS_AT_ONCE, cutPoints, panelCount, panelOf, tensorDrawing, tensorGuide } from "./tensor.js";
import { catalogKeys, keyTree } from "./tree.js";
import { counted, rankList } from "./words.js";

const FIGURE_HEIGHT = 300;
const HINT = "Hover or click a rank or a shard.";
const EVIDENCE_TONES = { recorded: "good", declared: "good", ambiguous: "warning", irregular: "warning" };

function masthead({ title, summary, verdict }) {
  const report = html("div", { class: "dv-report", hidden: true }, outcomeNotice(verdict));
  const toggle = () => badge.setAttribute("aria-expanded", String(!report.toggleAttribute("hidden")));
  const attributes = { class: `dv-badge dv-${verdict.tone}`, "aria-expanded": "false" };
  const badge = button(`${verdict.text} ▾`, toggle, attributes);
  return [div("masthead", html("b", {}, title), span("faint", summary), badge), report];
}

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
function tensorPane(sent, host) {
  const shardMap = linkedShardMap(sent);
  const cuts = cutPoints(shardMap);
  const [controls, figures, cards] = [div("bar"), div("figures"), div("cards")];
  const [legend, caption] = [div("bar"), html("div", { class: "dv-caption", "aria-live": "polite" })];
  const values = new Map();
  let [selection, mesh, tensor, drawn, firstPanel] = [null, null, null, null, 0];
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
    keepingFocus(figures, draw);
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
    fill(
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
    values.set(name, await host.readValues(selection.key, selection.shard));
    keepingFocus(cards, drawCards);
  }

  function drawCards() {
    const { rank } = selection;
    const [shard, known] = [shardMap.shards[selection.shard], values.get(valuesKey())];
    fill(
      cards,
      rank !== null && rankCard(shardMap, host.catalog, rank, (id) => host.select({ shard: id })),
      shard && shardCard(shardMap, shard, host.hasKernel && !known?.heat && read),
      shard && known && valuesCard(known),
    );
  }

  function turnToChoice(before) {
    if (String(before?.dims) !== String(selection.dims)) firstPanel = 0;
    else if (before.rank === selection.rank && before.shard === selection.shard) return;
    const shard = shardMap.shards[selection.shard] ?? holdingsOf(shardMap, selection.rank)[0]?.shard;
    const panel = shard && !shard.empty ? panelOf(cuts, dims(), shard) : firstPanel;
    firstPanel = panel - (panel % PANELS_AT_ONCE);
  }

  function show(next) {
    const before = selection;
    selection = next;
    turnToChoice(before);
    const look = [next.color, dims(), firstPanel].join();
    const problem = shardMap.measures?.[next.color]?.problem;
    const bar = [controlBar(shardMap, next, dims(), host), problem && notice("warning", problem)];
    const settings = ({ color, dims, candidate, mesh, rank }) => [color, dims, candidate, mesh, rank].join();
    if (!before || settings(before) !== settings(next)) fill(controls, bar);
    if (look === drawn) light();
    else draw();
    drawn = look;
    drawCards();
  }

  return { nodes: [evidenceNote(shardMap.layout), controls, figures, legend, caption, cards], show, draw };
}

/** An object, or a tensor that cannot be drawn. */
function plainPane(keyData) {
  const nodes = [
    facts(keyData.facts ?? []),
    keyData.value !== undefined && html("pre", { class: "dv-value" }, keyData.value),
    keyData.notice && notice("info", keyData.notice),
  ];
  return { nodes, show() {}, draw() {} };
}

export function explorer(container, host) {
  const keys = catalogKeys(host.catalog);
  const tree = keyTree(keys, host.catalog.omitted, {
    onChoose: (key) => host.select({ key }),
    onSearch: (search) => host.select({ search }),
  });
  const status = html("div", { class: "dv-status", role: "status" });
  const main = div("main");
  const root = widgetRoot("explorer", masthead(host.catalog), div("body", tree.node, div("side", status, main)));
  let [keyData, pane] = [null, null];
  container.append(root);

  function showKey(selection) {
    pane = keyData.geometry ? tensorPane(keyData, host) : plainPane(keyData);
    const findings = div("findings", (keyData.findings ?? []).map(findingNotice));
    fill(main, heading(keys.get(selection.key), keyData, host.select), pane.nodes, findings);
  }

  function show(selection, next) {
    tree.show(selection);
    keepingFocus(main, () => {
      if (next !== keyData) {
        keyData = next;
        showKey(selection);
      }
      pane.show(selection);
    });
  }

  const close = onWidthChange(root, () => {
    tree.reveal();
    keepingFocus(main, () => pane?.draw());
  });
  return { show, close, say: (tone, text) => fill(status, text && notice(tone, text)) };
}
