// @ts-nocheck
// The searchable tree of keys. Keys that differ only in numbers share one row.

import { div, fill, html, span, uniqueId, update } from "./dom.js";
import { button } from "./inputs.js";
import { MARKS, keyNamed, marksOf, matcher, nearestKey, shortened } from "./keys.js";
import { byteSize, counted, grouped, groupsOf, numberRuns, sum } from "./words.js";

const ROW_HEIGHT = 22;
const DRAWN_ROWS = 60;
const OPEN_AT_FIRST = 60;
// Keys arrive with their control characters spelled out, so none holds this one.
const NUMBER = "\0";

function grownTree(keys) {
  const root = { path: "", children: new Map() };
  for (const [fold, members] of groupsOf(keys, (key) => key.fold)) {
    let node = root;
    const parts = fold.pieces.join(NUMBER).split(".");
    parts.forEach((part, at) => {
      // A key can also be the start of other keys, so a leaf is filed apart from its branch.
      const name = at === parts.length - 1 ? `${part}\n${members[0].id}` : part;
      if (!node.children.has(name)) {
        node.children.set(name, { part, path: `${node.path}.${name}`, children: new Map(), keys: [] });
      }
      node = node.children.get(name);
      for (const member of members) node.keys.push(member);
    });
  }
  return root;
}

/** The rows in view, with each chain of only children joined into one. */
function visibleRows(parent, isOpen, depth = 0, slot = 0, rows = []) {
  for (let node of parent.children.values()) {
    let template = node.part;
    while (node.children.size === 1) {
      [node] = node.children.values();
      template += `.${node.part}`;
    }
    const leaf = node.children.size === 0;
    const row = { node, parent, template, depth, slot, leaf, open: !leaf && isOpen(node, depth) };
    rows.push(row);
    if (row.open) visibleRows(node, isOpen, depth + 1, slot + template.split(NUMBER).length - 1, rows);
  }
  return rows;
}

function rowLabel({ node, template, slot }) {
  const pieces = template.split(NUMBER).map((piece, at) => {
    if (at === 0) return piece;
    const runs = numberRuns(node.keys.map((key) => key.numbers[slot + at - 1]), "..", 3);
    const single = runs.length === 1 && !runs[0].includes(".");
    return `${single ? runs[0] : `{${runs.join(",")}}`}${piece}`;
  });
  return pieces.join("");
}

function withRangesColoured(label) {
  return label.split(/(\{[\d.,…]+\})/).map((part, at) => (at % 2 ? span("folded", part) : part));
}

function rowDetail({ node: { keys }, leaf }) {
  if (!leaf) return byteSize(sum(keys.map((key) => key.nbytes)));
  return keys.every((key) => key.kind === keys[0].kind) ? keys[0].kind : "various";
}

/** Of a folded row's keys with the worst mark, the one nearest to the layer that is shown now. */
function likeliestKey(keys, current) {
  const [worst] = marksOf(keys);
  return nearestKey(worst ? keys.filter((key) => key.marks?.includes(worst)) : keys, current);
}

export function keyTree(keys, omitted, select) {
  const id = uniqueId();
  const toggled = new Map();
  const ruler = document.createElement("canvas").getContext("2d");
  let onlyMarked = false;
  let [query, root, rows, matches, cursor, current, openDepth] = [null, null, [], [], 0, null, 0];

  const isOpen = (node, depth) => toggled.get(node.path) ?? depth < openDepth;
  const holdsCurrent = (row) => row.node.keys.includes(current);

  function drawRow({ row, at, label }, siblings, { width, fontFamily }) {
    const [marks, detail] = [marksOf(row.node.keys), rowDetail(row)];
    const indent = 4 + Math.min(row.depth, 8) * 10;
    ruler.font = `${row.leaf ? 400 : 600} 12px ${fontFamily}`;
    const widthOf = (text) => ruler.measureText(text).width;
    const room = width - indent - 30 - widthOf(detail) - sum(marks.map((mark) => 12 + widthOf(MARKS[mark].symbol)));
    const name = shortened(label, siblings, (text) => widthOf(text) <= room);
    const node = html("div", {
      id: `${id}-${at}`,
      class: `dv-row${at === cursor ? " dv-cursor" : ""}${row.leaf ? "" : " dv-branch"}`,
      role: "treeitem",
      title: row.node.keys.length === 1 ? row.node.keys[0].text : label,
      "aria-label": name === label ? null : label,
      "aria-level": row.depth + 1,
      "aria-expanded": row.leaf ? null : String(row.open),
      "aria-selected": String(row.leaf && holdsCurrent(row)),
      onclick: () => activate(at),
    },
    span("twist", row.leaf ? "" : row.open ? "▾" : "▸"),
    span("row-name", withRangesColoured(name)),
    marks.map((mark) => html("span", { class: `dv-mark dv-${mark}`, title: MARKS[mark].meaning }, MARKS[mark].symbol)),
    span("row-detail", detail));
    node.style.paddingLeft = `${indent}px`;
    return node;
  }

  function draw() {
    const first = Math.max(0, Math.floor(list.scrollTop / ROW_HEIGHT) - 10);
    const shown = rows.slice(first, first + DRAWN_ROWS).map((row, at) => ({ row, at: first + at, label: rowLabel(row) }));
    const siblingsOf = ({ row }) => shown.filter((other) => other.row.parent === row.parent).map(({ label }) => label);
    const look = { width: list.clientWidth || Infinity, fontFamily: getComputedStyle(list).fontFamily };
    body.style.height = `${rows.length * ROW_HEIGHT}px`;
    body.style.paddingTop = `${first * ROW_HEIGHT}px`;
    fill(body, shown.map((one) => drawRow(one, siblingsOf(one), look)));
    list.setAttribute("aria-activedescendant", `${id}-${cursor}`);
  }

  function moveTo(at) {
    cursor = Math.max(0, Math.min(rows.length - 1, at));
    body.style.height = `${rows.length * ROW_HEIGHT}px`;
    const top = cursor * ROW_HEIGHT;
    const lowest = top + ROW_HEIGHT - list.clientHeight;
    if (list.clientHeight) list.scrollTop = Math.min(top, Math.max(lowest, list.scrollTop));
    draw();
  }

  function activate(at) {
    const row = rows[at];
    if (!row.leaf) {
      toggled.set(row.node.path, !row.open);
      rows = visibleRows(root, isOpen);
    } else if (!holdsCurrent(row)) select({ key: likeliestKey(row.node.keys, current).id });
    moveTo(at);
  }

  function onkeydown(event) {
    const row = rows[cursor];
    const jumps = { ArrowDown: 1, ArrowUp: -1, PageDown: 15, PageUp: -15, Home: -1e9, End: 1e9 };
    if (!row) return;
    if (event.key in jumps) moveTo(cursor + jumps[event.key]);
    else if (event.key === "Enter" || event.key === " ") activate(cursor);
    else if (event.key === "ArrowRight") row.open ? moveTo(cursor + 1) : activate(cursor);
    else if (event.key === "ArrowLeft" && row.open) activate(cursor);
    else if (event.key === "ArrowLeft") {
      moveTo(rows.findLastIndex((other, at) => at < cursor && other.depth < row.depth));
    } else return;
    event.preventDefault();
    event.stopPropagation();
  }

  function onSearchKey(event) {
    const first = rows.findIndex((row) => row.leaf);
    if (first < 0 || !["Enter", "ArrowDown"].includes(event.key)) return;
    const exact = keyNamed(matches, query);
    if (event.key === "ArrowDown") list.focus();
    else if (exact) select({ key: exact.id });
    else activate(first);
    event.preventDefault();
    event.stopPropagation();
  }

  function filter() {
    const marked = [...keys.values()].filter((key) => key.marks);
    const isNarrowed = onlyMarked || query.trim() !== "";
    matches = (onlyMarked ? marked : [...keys.values()]).filter(matcher(query));
    root = grownTree(matches);
    const rowsTo = (limit) => visibleRows(root, (_, depth) => depth < limit).length;
    openDepth = isNarrowed ? Infinity : ([9, 3, 2, 1].find((d) => rowsTo(d) <= OPEN_AT_FIRST) ?? 0);
    rows = visibleRows(root, isOpen);
    const all = counted(keys.size, "key");
    const more = omitted ? `; ${grouped(omitted)} more are left out` : "";
    const narrow = button(`Only the ${grouped(marked.length)} marked`, () => select({ only_marked: !onlyMarked }), {
      "aria-label": "Only marked keys",
      "aria-pressed": String(onlyMarked),
    });
    const tally = span("tally", isNarrowed ? `${grouped(matches.length)} of ${all}` : all, more);
    update(footer, tally, (onlyMarked || marked.length > 0) && narrow);
  }

  function search(text) {
    query = text;
    toggled.clear();
    filter();
    moveTo(0);
  }

  function reveal() {
    for (let node = root; node; ) {
      node = [...node.children.values()].find((child) => child.keys.includes(current));
      if (node) toggled.set(node.path, true);
    }
    rows = visibleRows(root, isOpen);
    moveTo(rows.findIndex((row) => row.leaf && holdsCurrent(row)));
  }

  function show(selection, isMarkedAnew) {
    const typing = box.getRootNode().activeElement === box && query !== null;
    const text = typing ? query : selection.search;
    const isFiltered = text !== query || selection.only_marked !== onlyMarked;
    onlyMarked = selection.only_marked;
    if (isFiltered) search((box.value = text));
    else if (isMarkedAnew) (filter(), draw());
    if (!isFiltered && keys.get(selection.key) === current) return;
    current = keys.get(selection.key);
    reveal();
  }

  const box = html("input", {
    type: "search",
    placeholder: "Search keys",
    "aria-label": "Search keys",
    spellcheck: "false",
    oninput: () => (search(box.value), select({ search: box.value })),
    onkeydown: onSearchKey,
  });
  const body = div("rows");
  const list = html("div", {
    class: "dv-list",
    role: "tree",
    tabindex: 0,
    "aria-label": "Keys",
    onscroll: draw,
    onkeydown,
  }, body);
  const footer = div("tree-footer");
  return { node: div("tree", box, list, footer), show, reveal };
}
