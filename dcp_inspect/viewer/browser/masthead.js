// @ts-nocheck
// The top of the viewer: which checkpoint this is, its verdict, and the scan of all keys.

import { casualtyList } from "./casualties.js";
import { outcomeNotice } from "./details.js";
import { div, html, span, update } from "./dom.js";
import { button } from "./inputs.js";
import { counted, grouped } from "./words.js";

/** `open(key, region)` shows a key, and the shard with that region if one is given. */
export function masthead({ catalog, kernel }, open) {
  const node = div("top");
  let [faults, casualties, isOpen, scanning] = [null, null, false, null];

  /** A step at a time, so that clicks are answered meanwhile and it can be stopped. */
  async function scan() {
    const mine = (scanning = {});
    draw();
    while (scanning === mine && node.isConnected && (await kernel.scanFurther()));
    if (scanning === mine) stop();
  }

  function stop() {
    scanning = null;
    draw();
  }

  function scanControls() {
    const { keys, total, share } = faults.scanned;
    if (keys === total) return null;
    const title = `Read every value, to find corrupt bytes${catalog.against ? ", differences" : ""}, NaN and other impossible values`;
    const text = scanning ? "Stop" : keys ? "Scan the rest" : "Scan all keys";
    return [
      scanning && html("progress", { value: share, "aria-label": "Scan" }),
      (scanning || keys > 0) && span("faint", `${grouped(keys)} of ${counted(total, "key")} scanned`),
      button(text, scanning ? stop : scan, { "data-name": "scan", title }),
    ];
  }

  function draw() {
    const { verdict } = faults;
    const toggle = () => ((isOpen = !isOpen), draw());
    const attributes = { class: `dv-badge dv-${verdict.tone}`, "aria-expanded": String(isOpen) };
    const other = catalog.against && span("against", "against ", html("b", {}, catalog.against));
    const actions = div("actions", kernel && scanControls(), button(`${verdict.text} ▾`, toggle, attributes));
    update(
      node,
      div("masthead", html("b", {}, catalog.title), other, span("faint", catalog.summary), actions),
      isOpen && div("report", outcomeNotice(verdict, open), casualties),
    );
  }

  function show(next) {
    if (next === faults) return;
    faults = next;
    casualties = casualtyList(faults.casualties, open);
    draw();
  }

  return { node, show };
}
