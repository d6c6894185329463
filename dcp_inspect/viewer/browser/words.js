// @ts-nocheck
// Numbers, sizes and boxes, spelled as the rest of the package spells them, and sums over lists.

const THOUSANDS = new Intl.NumberFormat("en-US"); // toLocaleString makes one for each call

export function grouped(number) {
  return THOUSANDS.format(number);
}

export function counted(count, noun) {
  return `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function brief(number) {
  const size = Math.abs(number);
  const plain = size === 0 || (size >= 1e-3 && size < 1e6);
  return plain ? String(Number(number.toPrecision(3))) : number.toExponential(1);
}

export function byteSize(count) {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  let unit = 0;
  for (; count >= 999.5 && unit < units.length - 1; unit++) count /= 1000;
  return `${Number(count.toPrecision(3))} ${units[unit]}`;
}

export function shapeText(shape) {
  return shape.join("×") || "scalar";
}

export function regionText({ offsets, sizes }) {
  return `[${offsets.map((start, dim) => `${start}:${start + sizes[dim]}`).join(", ")}]`;
}

export function ascending(numbers) {
  return [...new Set(numbers)].sort((a, b) => a - b);
}

/** ["0", "1", "4-7"], with at most `limit` parts. */
export function numberRuns(numbers, dash, limit) {
  const sorted = ascending(numbers);
  const parts = [];
  for (let start = 0, end = 0; start < sorted.length; start = ++end) {
    while (sorted[end + 1] === sorted[end] + 1) end++;
    if (end - start > 1) parts.push(`${sorted[start]}${dash}${sorted[end]}`);
    else parts.push(...sorted.slice(start, end + 1).map(String));
  }
  return parts.length <= limit ? parts : [...parts.slice(0, limit - 1), "…", parts.at(-1)];
}

export function rankList(ranks) {
  const known = ascending(ranks).filter((rank) => rank >= 0);
  if (!known.length) return "an unknown rank";
  return `rank${known.length === 1 ? "" : "s"} ${numberRuns(known, "-", 8).join(", ")}`;
}

/** A Map from each result of `nameOf` to its items, in order. */
export function groupsOf(items, nameOf) {
  const groups = new Map();
  for (const item of items) {
    const name = nameOf(item);
    if (groups.has(name)) groups.get(name).push(item);
    else groups.set(name, [item]);
  }
  return groups;
}

export function bestOf(items, meritOf) {
  return items.reduce((found, item) => (meritOf(item) > meritOf(found) ? item : found));
}

export function range(count) {
  return Array.from({ length: count }, (_, index) => index);
}

export function largest(numbers) {
  return numbers.reduce((most, number) => (number > most ? number : most), 0);
}

export function product(numbers) {
  return numbers.reduce((result, number) => result * number, 1);
}

export function sum(numbers) {
  return numbers.reduce((result, number) => result + number, 0);
}
