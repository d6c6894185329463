// The viewer in an exported page, with the chosen key in its address.

import { pageViewer } from "./page_viewer.js";

function startPage(container, data) {
  const { view, select } = pageViewer(container, data, (id) => {
    // By name, so that a link still holds for a page that is written again.
    const key = view.keys.get(id);
    if (key) history.replaceState(null, "", `#${new URLSearchParams({ key: key.text })}`);
  });

  function followAddress() {
    const wanted = new URLSearchParams(location.hash.slice(1)).get("key");
    const found = wanted !== null && view.keyNamed(wanted);
    // A key that is not here is searched for, so that the tree says so.
    select(found ? { key: found.id } : wanted === null ? {} : { search: wanted });
  }

  addEventListener("hashchange", followAddress);
  followAddress();
}

startPage(document.getElementById("viewer"), JSON.parse(document.getElementById("data").textContent));
