// @ts-nocheck
// Elements are only ever built here, from nodes and strings, so no text can become markup.

import { textNodes } from "./direction.js";
import { groupsOf } from "./words.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const NO_SHORTCUTS = "data-lm-suppress-shortcuts";
/** What a widget is drawn for until it is in the page, and has a width of its own. */
export const WIDTH_BEFORE_LAYOUT = 700;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value !== null && value !== undefined && value !== false) {
      node.setAttribute(name, value === true ? "" : value);
    }
  }
  return fill(node, children);
}

/** Lists are flattened, and null and false are left out. */
function nodesOf(parent, children) {
  const present = children.flat(Infinity).filter((one) => one !== null && one !== undefined && one !== false);
  return present.flatMap((one) => (one instanceof Node ? one : textNodes(String(one), parent)));
}

/** Replace a node's children. For a part with anything that takes the focus, use `update`. */
export function fill(node, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of nodesOf(node, children)) fragment.append(child);
  node.replaceChildren(fragment);
  return node;
}

/** What an old node must share with a new one to stand in for it. A drawing or a list that opens is never reused. */
function roleOf(node) {
  if (node.nodeType === Node.TEXT_NODE) return "text";
  if (node.matches("svg, canvas, details")) return node;
  return [node.tagName, node.classList[0], node.dataset.name ?? node.getAttribute("aria-label")].join();
}

function matchChildren(parent, fresh) {
  const spare = groupsOf(parent.childNodes, roleOf);
  const wanted = fresh.map((node) => matched(spare.get(roleOf(node))?.shift(), node));
  for (const unused of [...spare.values()].flat()) unused.remove();
  wanted.forEach((node, at) => {
    if (parent.childNodes[at] !== node) parent.insertBefore(node, parent.childNodes[at] ?? null);
  });
}

function matched(old, fresh) {
  if (!old || old === fresh) return fresh;
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== NO_SHORTCUTS) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  old.onclick = fresh.onclick;
  if (old.showSetting) old.showSetting(fresh.setting);
  else matchChildren(old, [...fresh.childNodes]);
  return old;
}

/**
 * Make a node's children look like these, changing in place those that it has already. So a control
 * keeps its focus, its caret, an open menu and a click that has begun.
 */
export function update(parent, ...children) {
  const active = parent.getRootNode().activeElement;
  const hadFocus = parent.contains(active);
  matchChildren(parent, nodesOf(parent, children));
  if (!hadFocus || parent.getRootNode().activeElement === active) return;
  // Left alone, the focus would fall to the notebook, which takes the next key for a command.
  const label = active.getAttribute("aria-label");
  const heir = [...parent.querySelectorAll("[aria-label]")].find((node) => node.getAttribute("aria-label") === label);
  (heir ?? parent.closest(".dv")).focus({ preventScroll: true });
}

export function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

export function div(name, ...children) {
  return html("div", { class: `dv-${name}` }, children);
}

export function span(name, ...children) {
  return html("span", { class: `dv-${name}` }, children);
}

export function notice(tone, ...children) {
  return html("div", { class: `dv-notice dv-${tone}` }, children);
}

export function liveCaption() {
  return html("div", { class: "dv-caption", "aria-live": "polite" });
}

export function uniqueId() {
  return `dv-${Math.random().toString(36).slice(2)}`;
}

/** It also calls back for the first width, since a widget may be drawn before it is in the page. */
export function onWidthChange(node, redraw) {
  let width = 0;
  const observer = new ResizeObserver(() => {
    if (node.clientWidth === 0 || node.clientWidth === width) return;
    width = node.clientWidth;
    requestAnimationFrame(redraw);
  });
  observer.observe(node);
  return () => observer.disconnect();
}

/** A click anywhere in it gives it the focus, and then no key is a command to the notebook. */
export function widgetRoot(name, ...children) {
  // The `ignore` classes keep MathJax away from a `$` in a key.
  const root = html("div", { class: `dv dv-${name} tex2jax_ignore mathjax_ignore`, tabindex: -1 }, children);
  // Jupyter's shortcuts match the focused element itself, before they would see a mark on the root.
  root.addEventListener("focusin", ({ target }) => target.setAttribute(NO_SHORTCUTS, "true"));
  return root;
}
