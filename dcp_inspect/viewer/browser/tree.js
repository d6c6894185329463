// The searchable tree of keys. Keys that differ only in numbers share one row.

import { div, fill, html, span, uniqueId } from "./dom.js";
import { byteSize, counted, grouped, numberRuns, sum } from "./words.js";

const ROW_HEIGHT = 22;
const DRAWN_ROWS = 60;
const OPEN_AT_FIRST = 60;
// Keys arrive with their control characters spelled out, so none holds this one.
const NUMBER = "\0";

/** Every key, by its position in the checkpoint. */
export function catalogKeys(catalog) {
  const keys = new Map();
  for (const { pieces, members, numbers } of catalog.folds) {
    const fold = { pieces, keys: [] };
    members.forEach((id, at) => {
      const text = pieces.map((piece, slot) => piece + (numbers[at][slot] ?? "")).join("");
      const [kind, nbytes] = catalog.kinds[catalog.kind[id]];
      fold.keys.push({ id, text, numbers: numbers[at], fold, kind, nbytes, mark: catalog.marks[id] });
      keys.set(id, fold.keys.at(-1));
    });
  }
  return keys;
}

/** Every word must occur. In a word, `*` or a folded range stands for anything. */
function matcher(query) {
  const words = query.toLowerCase().replace(/\{[\d.,… ]+\}/g, "*").split(/\s+/).filter(Boolean);
  const patterns = words.map((word) => word.replace(/^["']|["'],?$/g, "").split("*"));
  return (key) => {
    const text = key.text.toLowerCase();
    return patterns.every((parts) => {
      let at = 0;
      return parts.every((part) => (at = text.indexOf(part, at)) >= 0 && (at += part.length) >= 0);
    });
  };
}

function grownTree(keys) {
  const folds = new Map();
  for (const key of keys) (folds.get(key.fold) ?? folds.set(key.fold, []).get(key.fold)).push(key);
  const root = { path: "", children: new Map() };
  for (const [fold, members] of folds) {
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
    const row = { node, template, depth, slot, leaf, open: !leaf && isOpen(node, depth) };
    rows.push(row);
    if (row.open) visibleRows(node, isOpen, depth + 1, slot + template.split(NUMBER).length - 1, rows);
  }
  return rows;
}

function rowLabel({ node, template, slot }) {
  return template.split(NUMBER).map((piece, at) => {
    if (at === 0) return piece;
    const runs = numberRuns(node.keys.map((key) => key.numbers[slot + at - 1]), "..", 3);
    const single = runs.length === 1 && !runs[0].includes(".");
    return [single ? runs[0] : span("folded", `{${runs.join(",")}}`), piece];
  });
}

function rowDetail({ node: { keys }, leaf }) {
  if (!leaf) return byteSize(sum(keys.map((key) => key.nbytes)));
  return keys.every((key) => key.kind === keys[0].kind) ? keys[0].kind : "various";
}

function worstMark(keys) {
  return ["error", "warning"].find((mark) => keys.some((key) => key.mark === mark));
}

/** Of a folded row's keys: one with an error, or else the one in the layer that is shown now. */
function likeliestKey(keys, current) {
  const merit = (key) =>
    100 * (key.mark === "error") + sum(key.numbers.map((n, at) => n === current?.numbers[at]));
  return keys.reduce((best, key) => (merit(key) > merit(best) ? key : best));
}

export function keyTree(keys, omitted, { onChoose, onSearch }) {
  const id = uniqueId();
  const toggled = new Map();
  let [query, root, rows, matches, cursor, current, openDepth] = [null, null, [], [], 0, null, 0];

  const isOpen = (node, depth) => toggled.get(node.path) ?? depth < openDepth;
  const holdsCurrent = (row) => row.node.keys.includes(current);

  function drawRow(row, at) {
    const mark = worstMark(row.node.keys);
    const name = span("row-name", rowLabel(row));
    const node = html("div", {
      id: `${id}-${at}`,
      class: `dv-row${at === cursor ? " dv-cursor" : ""}${row.leaf ? "" : " dv-branch"}`,
      role: "treeitem",
      title: row.node.keys.length === 1 ? row.node.keys[0].text : name.textContent,
      "aria-level": row.depth + 1,
      "aria-expanded": row.leaf ? null : String(row.open),
      "aria-selected": String(row.leaf && holdsCurrent(row)),
      onclick: () => activate(at),
    },
    span("twist", row.leaf ? "" : row.open ? "▾" : "▸"),
    name,
    mark && html("span", { class: `dv-mark dv-${mark}`, title: mark }, "!"),
    span("row-detail", rowDetail(row)));
    node.style.paddingLeft = `${4 + Math.min(row.depth, 8) * 10}px`;
    return node;
  }

  function draw() {
    const first = Math.max(0, Math.floor(list.scrollTop / ROW_HEIGHT) - 10);
    const shown = rows.slice(first, first + DRAWN_ROWS);
    body.style.height = `${rows.length * ROW_HEIGHT}px`;
    body.style.paddingTop = `${first * ROW_HEIGHT}px`;
    fill(body, shown.map((row, at) => drawRow(row, first + at)));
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
    } else if (!holdsCurrent(row)) onChoose(likeliestKey(row.node.keys, current).id);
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
    const exact = matches.find((key) => key.text === query.trim());
    if (event.key === "ArrowDown") list.focus();
    else if (exact) onChoose(exact.id);
    else activate(first);
    event.preventDefault();
    event.stopPropagation();
  }

  function search(text) {
    query = text;
    matches = [...keys.values()].filter(matcher(text));
    root = grownTree(matches);
    toggled.clear();
    const rowsTo = (limit) => visibleRows(root, (_, depth) => depth < limit).length;
    openDepth = text.trim() ? Infinity : ([9, 3, 2, 1].find((d) => rowsTo(d) <= OPEN_AT_FIRST) ?? 0);
    rows = visibleRows(root, isOpen);
    const all = counted(keys.size, "key");
    const more = omitted ? `; ${grouped(omitted)} more are left out` : "";
    fill(tally, text.trim() ? `${grouped(matches.length)} of ${all}` : all, more);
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

  function show(selection) {
    const typing = box.getRootNode().activeElement === box;
    const searched = selection.search !== query && !(typing && query !== null);
    if (searched) search((box.value = selection.search));
    if (!searched && keys.get(selection.key) === current) return;
    current = keys.get(selection.key);
    reveal();
  }

  const box = html("input", {
    type: "search",
    placeholder: "Search keys",
    "aria-label": "Search keys",
    spellcheck: "false",
    oninput: () => (search(box.value), onSearch(box.value)),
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
  const tally = div("tally");
  return { node: div("tree", box, list, tally), show, reveal };
}
