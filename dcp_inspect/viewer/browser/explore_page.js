// @ts-nocheck
// The viewer in an exported page, with the chosen key in its address.

import { followAddress, setAddress } from "./address.js";
import { pageViewer } from "./page_viewer.js";

function startPage(container, data) {
  const { view, select } = pageViewer(container, data, (id) => {
    const key = view.keys.get(id);
    if (key) setAddress({ key: key.text });
  });

  followAddress((names) => {
    const wanted = names.get("key");
    const found = wanted !== null && view.keyNamed(wanted);
    // A key that is not here is searched for, so that the tree says so.
    select(found ? { key: found.id } : wanted === null ? {} : { search: wanted });
  });
}

startPage(document.getElementById("viewer"), JSON.parse(document.getElementById("data").textContent));
