// The list of what is lost, which the findings refer to. Each entry opens its key and shard.

import { div, fill, html, span } from "./dom.js";
import { button } from "./inputs.js";
import { grouped } from "./words.js";

/**
 * @typedef {[key: number | null, name: string, region: string | null, file: string | null]} Casualty
 * @typedef {(key: number, region: string | null) => void} Open
 */

/**
 * Closed at first, and filled only when it is opened.
 * @param {{count: number, rows: Casualty[]}} casualties
 * @param {Open} open
 */
export function casualtyList({ count, rows }, open) {
  if (!count) return null;
  const list = div("casualty-rows");
  const more = count - rows.length;
  const rest = more > 0 && div("faint", `The casualties of a check, in Python, have the other ${grouped(more)}.`);
  const ontoggle = () => fill(list, rows.map((row) => casualtyRow(row, open)), rest);
  const summary = html("summary", {}, `Casualties (${grouped(count)})`);
  return html("details", { class: "dv-casualties", ontoggle }, summary, list);
}

/**
 * @param {Casualty} casualty
 * @param {Open} open
 */
function casualtyRow([key, name, region, file], open) {
  const text = region ? `${name} ${region}` : name;
  const link = key === null ? span("code", text) : button(text, () => open(key, region), { class: "dv-link" });
  return div("casualty", link, file && span("faint", file));
}
