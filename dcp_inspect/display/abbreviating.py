"""Long keys made short, without losing the parts that tell them from one another."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from os.path import commonprefix

import numpy as np

from dcp_inspect.wording import printable


class Abbreviator:
    """Keeps what lies around each place where a name parts from another, and its two ends."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names = sorted({printable(name) for name in names})

    def __call__(self, name: str, limit: int) -> str:
        """Printable, and at most `limit` characters long."""
        text = printable(name)
        if len(text) <= limit:
            return text
        # A difference is mostly a number or a word, so more is kept after it than before.
        places, distance = np.arange(len(text)), np.full(len(text), np.inf)
        for fork in self._forks(text):
            distance = np.minimum(distance, np.maximum(places - fork, 1.5 * (fork - places)))
        distance = np.minimum(distance, 2 + np.minimum(2 * places, places[::-1]) / 2)
        nearest = np.argsort(distance, kind="stable")
        for count in range(limit - 1, 0, -1):
            kept = np.sort(nearest[:count]).tolist()
            pairs = zip([-1, *kept], [*kept, len(text)], strict=True)
            shown = "".join("…" * (at > last + 1) + text[at : at + 1] for last, at in pairs)
            if len(shown) <= limit:
                return shown
        return "…"

    def _forks(self, text: str) -> Iterable[int]:
        """Each place where some name first differs from this one."""
        names, prefix, bound = self._names, text, f"{text}\0"
        while prefix:
            # The names that start with the prefix lie together. The next fork is with a neighbour.
            low, high = bisect_left(names, prefix), bisect_left(names, bound)
            if not (neighbours := names[max(low - 1, 0) : low] + names[high : high + 1]):
                return
            shared = (commonprefix([prefix, other]) for other in neighbours)  # noqa: RUF071
            prefix = max(shared, key=len)
            bound = f"{prefix}\U0010ffff"
            yield len(prefix)
