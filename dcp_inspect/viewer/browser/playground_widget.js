// @ts-nocheck
// The playground: one tensor saved on one mesh and loaded on another, with no checkpoint.

import { outcomeNotice } from "./details.js";
import { WIDTH_BEFORE_LAYOUT, div, fill, html, liveCaption, notice, onWidthChange, span, update, widgetRoot } from "./dom.js";
import { figure } from "./figure.js";
import { flowFigure } from "./flow.js";
import { button, choice, entry, field } from "./inputs.js";
import { kernelLink, packedTrait } from "./kernel.js";
import { meshDrawing, meshGuide } from "./mesh.js";
import { painter } from "./paint.js";
import { holdingsOf, linkedShardMap, litBy } from "./holdings.js";
import { PANELS_AT_ONCE, cutPoints, panelCount, tensorDrawing } from "./tensor.js";
import { byteSize, range, rankList, regionText, sum } from "./words.js";

const COLUMN_GAP = 20;
const SIDES = { save: { title: "Save", role: "saver" }, load: { title: "Load", role: "loader" } };

function sideControls(side, shardMap, meshText, ask) {
  const { title } = SIDES[side];
  const { axes } = shardMap.layout.mesh;
  const usual = ["Replicate()", ...range(shardMap.shape.length).map((dim) => `Shard(${dim})`)];
  const menus = axes.map(({ name, placement }, at) => {
    const options = [...new Set([...usual, placement])].map((text) => [text, text]);
    // Only this one is sent, since the others may have changes that await their answer.
    const choose = (to) => ask("place", { side, axis: at, placement: to });
    return field(name, choice(`${title} placement ${at}`, options, placement, choose));
  });
  const mesh = entry(`${title} mesh`, meshText, (to) => ask("select", { [`${side}_mesh`]: to }), { size: 14 });
  return div("controls", field("mesh", mesh), menus);
}

function trafficCaption(side, rank, shardMap, flows) {
  const box = holdingsOf(shardMap, rank)[0]?.shard;
  const [read, needed] = ["read", "needed"].map((name) => byteSize(sum(flows.map((f) => f[name]))));
  if (!box) return `${side === "save" ? "Saving" : "Loading"} rank ${rank} has an empty shard.`;
  if (side === "load") {
    const sources = rankList(flows.map((flow) => flow.saver));
    return `Loading rank ${rank} needs ${regionText(box)}, ${needed}, and reads ${read} from ${sources}.`;
  }
  if (!flows.length) return `Saving rank ${rank} holds a replica of ${regionText(box)}, and writes nothing.`;
  const readers = rankList(flows.map((flow) => flow.loader));
  return `Saving rank ${rank} writes ${regionText(box)}, which is read whole by ${readers}.`;
}

/** The traffic lies between the two sides, or below them, or all three are stacked. */
function tripLayout(width) {
  const across = { trafficWidth: width, trafficHeight: 200 };
  if (width < 440) return { name: "stacked", sideWidth: width, ...across };
  if (width < 680) return { name: "paired", sideWidth: (width - COLUMN_GAP) / 2, ...across };
  const sideWidth = 0.33 * width;
  return { name: "wide", sideWidth, trafficWidth: width - 2 * (sideWidth + COLUMN_GAP), trafficHeight: 330 };
}

/** Both layouts and the traffic, linked by the rank that is hovered or chosen. */
function tripColumns(trip, width, caption, ask) {
  const shardMaps = { save: linkedShardMap(trip.save, "simulated"), load: linkedShardMap(trip.load, "simulated") };
  const flows = trip.flows.map(([saver, loader, needed, read]) => ({ saver, loader, needed, read }));
  const { name: layout, sideWidth, trafficWidth, trafficHeight } = tripLayout(width);
  const traffic = flowFigure(flows, trip.palette, trafficWidth, trafficHeight);
  const drawings = {};
  let chosen = null;

  function lightSide(side, lit) {
    drawings[side].mesh.light(lit?.ranks ?? null);
    drawings[side].tensor.light(lit?.shards ?? null);
  }

  function light(focus) {
    if (!focus) {
      Object.keys(SIDES).forEach((side) => lightSide(side, null));
      traffic.light(null);
      const copied = shardMaps.save.shards.some((shard) => shard.holders.length > 1);
      const assumed = copied && " The lowest replica is drawn as the writer; torch may pick another.";
      return fill(caption, span("faint", "Hover or click a rank, to see what it writes or reads.", assumed));
    }
    const { side, rank } = focus;
    const other = side === "save" ? "load" : "save";
    const isLit = (flow) => flow[SIDES[side].role] === rank;
    const peers = flows.filter(isLit).map((flow) => flow[SIDES[other].role]);
    const theirs = peers.flatMap((peer) => holdingsOf(shardMaps[other], peer).map((h) => h.shard.id));
    const related = (ids) => new Map(ids.map((id) => [id, "related"]));
    lightSide(side, litBy(shardMaps[side], { rank }));
    lightSide(other, { ranks: related(peers), shards: related(theirs) });
    traffic.light(isLit);
    fill(caption, trafficCaption(side, rank, shardMaps[side], flows.filter(isLit)));
  }

  function column(side) {
    const [shardMap, { title }] = [shardMaps[side], SIDES[side]];
    const paint = painter(shardMap, trip.palette, "rank");
    const linked = (drawing, label, noun, rankOf, idOf) => {
      const focusOn = (id) => (id === null ? null : { side, rank: rankOf(id) });
      return figure(drawing, {
        label: `${title}: ${label}`,
        noun,
        chosen: () => (chosen?.side === side ? idOf(chosen.rank) : null),
        onHover: (cell) => light(focusOn(cell?.id ?? null) ?? chosen),
        onPick: (id) => light((chosen = focusOn(id))),
      });
    };
    const view = { cuts: cutPoints(shardMap), dims: shardMap.geometry.dims };
    const same = (rank) => rank;
    const mesh = linked(meshDrawing(shardMap, paint, sideWidth, 124), "mesh", "rank", same, same);
    const tensor = linked(tensorDrawing(shardMap, paint, view, sideWidth, 230), "shards", "shard",
      (id) => shardMap.shards[id].writer, (rank) => holdingsOf(shardMap, rank)[0]?.shard.id);
    drawings[side] = { mesh, tensor };
    const controls = sideControls(side, shardMap, trip.meshes[side], ask);
    const panels = panelCount(view.cuts, view.dims);
    const cutOff = panels > PANELS_AT_ONCE && div("faint", `The first ${PANELS_AT_ONCE} of ${panels} panels.`);
    const guides = div("guides", div("overline", title), controls, meshGuide(shardMap));
    return div("column", guides, mesh.node, div("plate", tensor.node, cutOff));
  }

  const middle = div("traffic", div("guides", div("overline", "Traffic"), trip.summary), traffic.node);
  const columns = div("trip", column("save"), middle, column("load"));
  columns.dataset.layout = layout;
  light(null);
  return columns;
}

async function render({ model, el }) {
  const currentTrip = packedTrait(model, "_trip");
  const [bar, outcome, main, cautions] = [div("masthead"), div("outcome"), div("main"), div("cautions")];
  const caption = liveCaption();
  const link = kernelLink(model, ["_trip", "_outcome"], follow);
  const root = widgetRoot("playground", bar, div("side", link.status, outcome, cautions, main, caption));
  let [trip, isRunning, drawnWidth] = [null, false, 0];

  /** A result is for the settings that ran, so it goes as soon as anything else is asked for. */
  function ask(...request) {
    fill(outcome);
    return link.ask(...request);
  }

  function setRunning(state) {
    isRunning = state;
    drawBar();
  }

  async function run({ target }) {
    target.focus(); // a box that is being edited reports now
    setRunning(true);
    const waitingFor = "Launching ranks, saving and loading… Changes apply when this ends.";
    if (await link.settled()) await ask("run", {}, waitingFor);
    setRunning(false);
  }

  function drawBar() {
    const shape = entry("Shape", trip.shape, (to) => ask("select", { shape: to }), { size: 14 });
    // The box keeps the focus until the click, or its text could be refused before `run` looks.
    const onmousedown = (event) => event.preventDefault();
    const attributes = { class: "dv-primary", "aria-label": "Run this round trip", disabled: isRunning, onmousedown };
    const start = button("Run this round trip", run, attributes);
    update(bar, html("b", {}, "Resharding playground"), field("shape", shape), span("faint", trip.size), start);
  }

  function draw() {
    drawnWidth = main.clientWidth || WIDTH_BEFORE_LAYOUT;
    drawBar();
    update(main, tripColumns(trip, drawnWidth, caption, ask));
    fill(cautions, trip.cautions.map((text) => notice("warning", text)));
  }

  async function follow() {
    const [result, before] = [model.get("_outcome"), trip];
    trip = await currentTrip();
    // Beside a refusal, an earlier result would seem to be that of the refused entry.
    fill(outcome, result.headline && !model.get("_refusal") ? outcomeNotice(result) : null);
    if (trip !== before) draw();
  }

  el.append(root);
  await follow();
  const stopWatching = onWidthChange(root, () => main.clientWidth !== drawnWidth && draw());
  return () => (link.close(), stopWatching());
}

export default { render };
