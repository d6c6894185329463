// Keeps a key in Arabic or Hebrew from turning around the numbers and brackets that follow it.

const LETTER = "[\\u0590-\\u08ff\\ufb1d-\\ufdff\\ufe70-\\ufefc\\u{10800}-\\u{10fff}\\u{1e800}-\\u{1efff}]";
const RIGHT_TO_LEFT = new RegExp(`(${LETTER}+(?:[ _]${LETTER}+)*)`, "u");
const LEFT_TO_RIGHT_MARK = "\u200e";

/**
 * The nodes for a text, with each right-to-left run set apart. In HTML that adds no character, so a
 * key can still be copied. A drawing or a menu cannot hold elements in its text, and gets a mark.
 * @param {string} text
 * @param {Node} parent
 * @returns {Node[]}
 */
export function textNodes(text, parent) {
  const parts = text.split(RIGHT_TO_LEFT); // the runs are at the odd positions
  if (parts.length === 1 || parent instanceof SVGElement || parent instanceof HTMLOptionElement) {
    const marked = parts.map((part, at) => (at % 2 ? part + LEFT_TO_RIGHT_MARK : part));
    return [document.createTextNode(marked.join(""))];
  }
  return parts.map((part, at) => {
    if (at % 2 === 0) return document.createTextNode(part);
    const isolated = document.createElement("bdi");
    isolated.textContent = part;
    return isolated;
  });
}
