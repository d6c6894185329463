// Elements are only ever built here, from nodes and strings, so no text can become markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const LONG_MENU = 128;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined && value !== false) {
      node.setAttribute(name, value === true ? "" : value);
    }
  }
  return fill(node, children);
}

/** Replace a node's children. Lists are flattened, and null and false are left out. */
export function fill(node, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false) fragment.append(child);
  }
  node.replaceChildren(fragment);
  return node;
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

export function button(label, onclick, attributes = {}) {
  return html("button", { type: "button", onclick, ...attributes }, label);
}

/** A drop-down of [value, text, disabled] options. */
export function choice(label, options, current, onChoose) {
  const onchange = (event) => onChoose(options[event.target.selectedIndex][0]);
  const option = ([value, text, disabled]) =>
    html("option", { selected: value === current, disabled: Boolean(disabled) }, text);
  const menu = html("select", { "aria-label": label, onchange });
  const complete = () => menu.length < options.length && fill(menu, options.map(option));
  // Laying out a long menu takes longer than drawing a tensor, so it waits until it is wanted.
  const first = options.length > LONG_MENU ? options.filter(([value]) => value === current) : options;
  for (const event of ["pointerdown", "focus"]) menu.addEventListener(event, complete);
  return fill(menu, first.map(option));
}

/** A text box that reports when Enter is pressed or it is left. */
export function entry(label, value, onEnter, attributes = {}) {
  let reported = String(value);
  const report = (event) => onEnter((reported = event.target.value));
  const onchange = (event) => event.target.value !== reported && report(event);
  // Within a cell, JupyterLab cancels the change event that Enter would bring.
  const onkeydown = (event) => event.key === "Enter" && report(event);
  const common = { "aria-label": label, value, spellcheck: "false", onchange, onkeydown };
  return html("input", { ...common, ...attributes });
}

export function field(name, ...controls) {
  return span("field", span("faint", name), controls);
}

export function notice(tone, ...children) {
  return html("div", { class: `dv-notice dv-${tone}` }, children);
}

export function uniqueId() {
  return `dv-${Math.random().toString(36).slice(2)}`;
}

/** Rebuild a part of `root`, and give the focus back to the control with the same label. */
export function keepingFocus(root, rebuild) {
  const active = root.getRootNode().activeElement;
  const label = root.contains(active) ? active.getAttribute("aria-label") : null;
  rebuild();
  if (!label || root.contains(active)) return;
  const labelled = [...root.querySelectorAll("[aria-label]")];
  labelled.find((node) => node.getAttribute("aria-label") === label)?.focus({ preventScroll: true });
}

export function onWidthChange(node, redraw) {
  let width = node.clientWidth;
  const observer = new ResizeObserver(() => {
    if (node.clientWidth === 0 || node.clientWidth === width) return;
    width = node.clientWidth;
    requestAnimationFrame(redraw);
  });
  observer.observe(node);
  return () => observer.disconnect();
}

export function widgetRoot(name, ...children) {
  // The attribute keeps JupyterLab's shortcuts away, and the classes MathJax, from a `$` in a key.
  const classes = `dv dv-${name} tex2jax_ignore mathjax_ignore`;
  return html("div", { class: classes, "data-lm-suppress-shortcuts": "true" }, children);
}
