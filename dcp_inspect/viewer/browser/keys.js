// @ts-nocheck
// The checkpoint's keys: their marks, finding them by typed or pasted text, and shortening them.

import { ascending, bestOf, sum } from "./words.js";

/** Worst first. */
export const MARKS = {
  error: { symbol: "!", meaning: "error" },
  nan: { symbol: "NaN", meaning: "NaN" },
  inf: { symbol: "∞", meaning: "Inf" },
  diff: { symbol: "Δ", meaning: "differs" },
  warning: { symbol: "?", meaning: "warning" },
};
const ESCAPES = { n: "\n", r: "\r", t: "\t" };
const MOST_TELLING_PLACES = 3;

/** Those that any of the keys has, worst first. */
export function marksOf(keys) {
  return Object.keys(MARKS).filter((mark) => keys.some((key) => key.marks?.includes(mark)));
}

/** Of a fold's keys, the one that shares the most numbers with `other`, if there is one. */
export function nearestKey(keys, other) {
  return bestOf(keys, (key) => sum(key.numbers.map((number, at) => number === other?.numbers[at])));
}

/** Every key, by its position in the checkpoint. */
export function catalogKeys(catalog) {
  const keys = new Map();
  for (const { pieces, members, numbers } of catalog.folds) {
    const fold = { pieces, keys: [] };
    members.forEach((id, at) => {
      const text = pieces.map((piece, slot) => piece + (numbers[at][slot] ?? "")).join("");
      const [kind, nbytes] = catalog.kinds[catalog.kind[id]];
      fold.keys.push({ id, text, numbers: numbers[at], fold, kind, nbytes });
      keys.set(id, fold.keys.at(-1));
    });
  }
  return keys;
}

/** Keys arrive with invisible characters spelled out, and are pasted with them either way. */
function unescaped(text) {
  return text.replace(/\\([nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})/g, (_, code) =>
    ESCAPES[code] ?? String.fromCodePoint(parseInt(code.slice(1), 16)),
  );
}

/** Without the differences that nobody sees or means. */
function loose(text) {
  return unescaped(text).replace(/\p{Cf}/gu, "").replace(/\s/g, " ").normalize().toLowerCase();
}

function unquoted(text) {
  return text.trim().replace(/^["']|["'],?$/g, "");
}

/** Every word must occur. In a word, `*`, a folded range or the `…` of a shortened key is anything. */
export function matcher(query) {
  const words = loose(query).replace(/\{[\d.,… ]+\}/g, "*").split(" ").filter(Boolean);
  const patterns = words.map((word) => unquoted(word).split(/[*…]|\.\.\./));
  const hasParts = (text, parts) => {
    let at = 0;
    return parts.every((part) => (at = text.indexOf(part, at)) >= 0 && (at += part.length) >= 0);
  };
  return (key) => patterns.every((parts) => hasParts((key.loose ??= loose(key.text)), parts));
}

/** The key that is exactly this text or, failing that, looks like it. */
export function keyNamed(keys, text) {
  const alike = [...keys].filter(matcher(text));
  const spellings = [text, unquoted(text)];
  for (const form of [String, unescaped, loose]) {
    const found = alike.find((key) => spellings.some((one) => form(one) === form(key.text)));
    if (found) return found;
  }
  return undefined;
}

/** As much of `text` as `fits`: its ends, and the places where it parts from each of `others`. */
export function shortened(text, others, fits) {
  if (fits(text)) return text;
  const parting = (other) => {
    let at = 0;
    while (at < text.length && text[at] === other[at]) at++;
    return at;
  };
  const telling = ascending(others.filter((other) => other !== text).map(parting)).slice(-MOST_TELLING_PLACES);
  const within = (reach) => {
    const spans = [[0, reach], ...telling.map((at) => [at - reach, at + reach + 1]), [text.length - reach, text.length]];
    let [kept, end] = ["", 0];
    for (const [from, to] of spans) {
      if (to <= end) continue;
      kept += from > end + 1 ? `…${text.slice(from, to)}` : text.slice(end, to);
      end = to;
    }
    return kept;
  };
  let reach = 32;
  while (reach > 1 && !fits(within(reach))) reach--;
  return within(reach);
}
