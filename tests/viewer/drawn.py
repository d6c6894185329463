"""What a page or a widget has really drawn, as the browser tests read it."""

from dcp_inspect.display.colors import DAMAGE_COLOR

ERROR_FILL = DAMAGE_COLOR

_FILL_UNDER = """(label) => {
  const { x, y } = label.getBBox();
  const paths = [...label.closest("svg").querySelectorAll(".dv-base > path")];
  return paths.find((path) => path.isPointInFill(new DOMPoint(x, y))).getAttribute("fill");
}"""
_CUT_OFF = """(root) => {
  const frame = root.getBoundingClientRect();
  const parts = [...root.querySelectorAll("input, select, button, svg, .dv-card, .dv-notice")];
  const isOutside = ({ left, right, width }) => width && (left < frame.left || right > frame.right);
  return parts.filter((part) => isOutside(part.getBoundingClientRect()))
    .map((part) => part.getAttribute("aria-label") ?? part.textContent);
}"""
_LEFT_EDGES = """(node, words) => words.map((word) => {
  const texts = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
  while (texts.nextNode() && !texts.currentNode.data.includes(word));
  const [range, at] = [new Range(), texts.currentNode.data.indexOf(word)];
  range.setStart(texts.currentNode, at);
  range.setEnd(texts.currentNode, at + word.length);
  return range.getBoundingClientRect().left;
})"""


def shards_filled(root, color):
    labels = root.get_by_label("Shards").locator("[data-shard]").all()
    filled = [label for label in labels if label.evaluate(_FILL_UNDER) == color]
    return sorted(int(label.get_attribute("data-shard")) for label in filled)


def cut_off(widget):
    """The controls, drawings and cards that reach past the widget's sides."""
    return widget.evaluate(_CUT_OFF)


def reads_left_to_right(node, *words):
    edges = node.evaluate(_LEFT_EDGES, list(words))
    return edges == sorted(edges)


def badge(root):
    return root.locator(".dv-masthead .dv-badge")
