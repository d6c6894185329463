// @ts-nocheck
// Buttons, menus and text boxes. A menu or a box shows the value that is in effect, except while
// the user is changing it or the change awaits its answer. So a refused change is taken back.

import { fill, html, span } from "./dom.js";

const LONG_MENU = 128;

/** A button that is really `disabled` would drop the focus. */
export function button(label, onclick, options = {}) {
  const { disabled, ...attributes } = options;
  const state = disabled ? { "aria-disabled": "true" } : { onclick };
  return html("button", { type: "button", ...state, ...attributes }, label);
}

/** `setting` is {value, onChange}, and `update` replaces it. `draw` puts it into the node. */
function settingControl(node, setting, draw) {
  let hold = null;
  node.showSetting = (next) => {
    node.setting = next;
    if (!hold) draw(next);
  };
  node.showSetting(setting);

  async function report(value) {
    const mine = (hold = {});
    await node.setting.onChange(value);
    if (hold !== mine) return;
    hold = null;
    draw(node.setting);
  }

  return { report, startEditing: () => (hold = "editing"), isEditing: () => hold === "editing" };
}

/** A drop-down of [value, text, disabled] options. */
export function choice(label, options, value, onChange) {
  const menu = html("select", { "aria-label": label });
  let [listed, isWanted] = [[], false];

  function draw({ options, value }) {
    // Laying out a long menu takes longer than drawing a tensor, so it waits until it is wanted.
    const shown = isWanted || options.length <= LONG_MENU ? options : options.filter(([one]) => one === value);
    if (JSON.stringify(shown) !== JSON.stringify(listed)) {
      fill(menu, shown.map(([, text, disabled]) => html("option", { disabled: Boolean(disabled) }, text)));
    }
    listed = shown;
    menu.selectedIndex = shown.findIndex(([one]) => one === value);
  }

  const { report } = settingControl(menu, { options, value, onChange }, draw);
  menu.onchange = () => report(listed[menu.selectedIndex][0]);
  menu.onpointerdown = menu.onfocus = () => {
    isWanted = true;
    menu.showSetting(menu.setting);
  };
  menu.onblur = () => (isWanted = false);
  return menu;
}

/** A text box that reports when Enter is pressed or it is left. */
export function entry(label, value, onChange, attributes = {}) {
  const box = html("input", { "aria-label": label, spellcheck: "false", ...attributes });
  const control = settingControl(box, { value, onChange }, (setting) => (box.value = setting.value));
  const finish = () => void (control.isEditing() && control.report(box.value));
  box.oninput = control.startEditing;
  box.onchange = box.onblur = finish;
  // Within a cell, JupyterLab cancels the change event that Enter would bring.
  box.onkeydown = (event) => void (event.key === "Enter" && finish());
  return box;
}

export function field(name, control) {
  const attributes = { class: "dv-field", "data-name": control.getAttribute("aria-label") };
  return html("span", attributes, span("faint", name), control);
}
