// @ts-nocheck
// What an exported page keeps in its address: names, so that a link still holds when the page is written again.

export function setAddress(names) {
  history.replaceState(null, "", `#${new URLSearchParams(names)}`);
}

/** Calls `show` with the address's names, now and whenever they are edited. */
export function followAddress(show) {
  const follow = () => show(new URLSearchParams(location.hash.slice(1)));
  addEventListener("hashchange", follow);
  follow();
}
