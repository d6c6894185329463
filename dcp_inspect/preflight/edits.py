"""The difference between two keys as a few edits, and a whole rename as a few rules."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import filterfalse
from typing import NamedTuple

from dcp_inspect.wording import quoted

Parts = tuple[str, ...]
Edits = tuple[tuple[Parts, Parts], ...]

WRAPPERS = frozenset(
    {
        "module",
        "_module",
        "_orig_mod",
        "_checkpoint_wrapped_module",
        "_fsdp_wrapped_module",
        "_fpw_module",
        "_forward_module",
        "_dmp_wrapped_module",
    }
)
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Rule(NamedTuple):
    change: str
    keys: int
    saved: str  # an example
    target: str


def unwrapped(key: str) -> Parts:
    *path, last = key.split(".")
    return (*filterfalse(WRAPPERS.__contains__, path), last)


def roots(old: Parts, new: Parts) -> tuple[Parts, Parts]:
    """What is left of two keys without their common ending."""
    shared, most = 0, min(len(old), len(new))
    while shared < most and old[-1 - shared] == new[-1 - shared]:
        shared += 1
    return old[: len(old) - shared], new[: len(new) - shared]


def edits(old: Parts, new: Parts) -> Edits:
    """The runs of parts that differ. Numbers are masked, so that all layers give the same edits."""
    old, new = roots(old, new)
    return _masked_edits(_masked(old), _masked(new))


def _masked(parts: Parts) -> Parts:
    return tuple("N" if part.isdecimal() else part for part in parts)


@lru_cache(maxsize=4096)
def _masked_edits(old: Parts, new: Parts) -> Edits:
    steps = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return tuple((old[a:b], new[c:d]) for tag, a, b, c, d in steps if tag != "equal")


def rules(rename: Mapping[str, str]) -> tuple[Rule, ...]:
    """The changes that a rename makes, commonest first. One key can undergo several."""
    counts: Counter[str] = Counter()
    examples: dict[str, tuple[str, str]] = {}
    for saved, target in rename.items():
        for change in _changes(_NUMBER.sub("0", saved), _NUMBER.sub("0", target)):
            counts[change] += 1
            examples.setdefault(change, (saved, target))
    return tuple(Rule(change, count, *examples[change]) for change, count in counts.most_common())


@lru_cache(maxsize=4096)
def _changes(saved: str, target: str) -> list[str]:
    had, has = (Counter(p for p in key.split(".")[:-1] if p in WRAPPERS) for key in (saved, target))
    changes = [_change((wrapper,), ()) for wrapper in had - has]
    changes += [_change((), (wrapper,)) for wrapper in has - had]
    old, new = unwrapped(saved), unwrapped(target)
    numbered = [parts[-3:-2] == ("state",) and parts[-2].isdecimal() for parts in (old, new)]
    if numbered[0] != numbered[1] and "state" in old and "state" in new:
        old, new = old[: old.index("state")], new[: new.index("state")]
        changes.append("name the parameters" if numbered[0] else "number the parameters")
    changes += [_change(*edit) for edit in edits(old, new)]
    return list(dict.fromkeys(changes)) or ["move a wrapper" if had else "change a number"]


def _change(old: Parts, new: Parts) -> str:
    before, after = (quoted(".".join(parts) + ".") for parts in (old, new))
    if old and new:
        return f"replace {before} with {after}"
    return f"remove {before}" if old else f"insert {after}"
