"""Long keys made short, without losing the parts that tell them from one another.

Tables and plots call this for their labels.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from os.path import commonprefix

import numpy as np

from dcp_inspect.wording import printable


class Abbreviator:
    """Shortens names. It keeps their two ends, and what lies around each fork.

    A fork is a position at which the name first differs from some other one of `names`.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names = sorted({printable(name) for name in names})

    def __call__(self, name: str, limit: int) -> str:
        """Printable, and at most `limit` characters long."""
        text = printable(name)
        if len(text) <= limit:
            return text
        positions = self._most_telling_first(text)
        # Each gap takes a character for its ellipsis, so keep fewer until the whole fits.
        for count in range(limit - 1, 0, -1):
            shown = _with_gaps(text, sorted(positions[:count]))
            if len(shown) <= limit:
                return shown
        return "…"

    def _most_telling_first(self, text: str) -> list[int]:
        """The positions of its characters, by their distance from a fork or an end."""
        positions = np.arange(len(text))
        from_end = positions[::-1]
        # The end of a key says more than its start, and both say less than a fork.
        distance = 2 + np.minimum(positions, from_end / 2)
        for fork in self._forks(text):
            # A difference is mostly a number or a word, so more is kept after it than before.
            from_fork = np.maximum(positions - fork, 1.5 * (fork - positions))
            distance = np.minimum(distance, from_fork)
        nearest_first: list[int] = np.argsort(distance, kind="stable").tolist()
        return nearest_first

    def _forks(self, text: str) -> Iterable[int]:
        """From the last to the first."""
        prefix = text
        past_prefix = f"{text}\0"  # at first only the name itself is set aside
        while prefix:
            # In sorted order, the names that start with the prefix lie together. The names on
            # either side of them share the most with it.
            low = bisect_left(self._names, prefix)
            high = bisect_left(self._names, past_prefix)
            neighbours = self._names[max(low - 1, 0) : low] + self._names[high : high + 1]
            if not neighbours:
                return
            shared = [commonprefix([prefix, other]) for other in neighbours]  # noqa: RUF071
            prefix = max(shared, key=len)
            past_prefix = f"{prefix}\U0010ffff"
            yield len(prefix)


def _with_gaps(text: str, kept: list[int]) -> str:
    """The characters at the sorted positions `kept`, with an ellipsis for each gap."""
    shown = ""
    next_position = 0
    for position in kept:
        if position > next_position:
            shown += "…"
        shown += text[position]
        next_position = position + 1
    return shown + "…" if next_position < len(text) else shown
