// From a typed index, such as a row, to the shards that hold it.

/**
 * @typedef {{offsets: number[], sizes: number[]}} Box
 * @typedef {{box: Box, problem?: undefined} | {box?: undefined, problem: string}} ParsedIndex
 */

const POSITION = /^-?\d+$/;
const RANGE = /^(-?\d+)?:(-?\d+)?$/;

/**
 * Reads an index as Python does: "1000", "-1, 5" or "[10:20, :]". Dimensions left out are whole.
 * @param {string} text
 * @param {number[]} shape
 * @returns {ParsedIndex}
 */
export function parsedIndex(text, shape) {
  const inner = text.normalize("NFKC").replace(/^\s*[[(]|[\])]\s*$/g, "");
  const parts = inner.split(",").map((part) => part.trim().replace(/\s*:\s*/g, ":").replaceAll("_", ""));
  if (parts.length > 1 && parts.at(-1) === "") parts.pop();
  const written = `'${text.trim()}'`;
  if (parts.length > shape.length) {
    return { problem: `${written} has ${parts.length} positions, and the tensor's shape is (${shape.join(", ")}).` };
  }
  /** @type {Box} */
  const box = { offsets: [], sizes: [] };
  for (const [dim, length] of shape.entries()) {
    const part = parts[dim] ?? ":";
    const span = spanOf(part, length);
    if (!span) return { problem: `${written} is no index. Type a row, as in 12, or more, as in 12, 0:8.` };
    const [start, end] = span;
    if (start < 0 || end > length || start >= end) {
      return { problem: `There is nothing at ${part} in dim ${dim}, which runs from 0 to ${length - 1}.` };
    }
    box.offsets.push(start);
    box.sizes.push(end - start);
  }
  return { box };
}

/**
 * Where one part of an index starts and ends, or null if it is neither a position nor a range.
 * @param {string} part
 * @param {number} length
 * @returns {[number, number] | null}
 */
function spanOf(part, length) {
  /** @param {string} number */
  const fromTheStart = (number) => (Number(number) < 0 ? Number(number) + length : Number(number));
  if (POSITION.test(part)) return [fromTheStart(part), fromTheStart(part) + 1];
  const range = RANGE.exec(part);
  if (!range) return null;
  const [, start = "0", end = String(length)] = range;
  return [Math.max(0, fromTheStart(start)), Math.min(length, fromTheStart(end))];
}

/**
 * @template {Box} Shard
 * @param {Shard[]} shards
 * @param {Box} box
 */
export function shardsMeeting(shards, box) {
  return shards.filter(({ offsets, sizes }) =>
    offsets.every((start, dim) => {
      const end = Math.min(start + sizes[dim], box.offsets[dim] + box.sizes[dim]);
      return Math.max(start, box.offsets[dim]) < end;
    }),
  );
}
