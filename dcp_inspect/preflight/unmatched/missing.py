"""Keys that the target wants and the checkpoint lacks, each with its likeliest cause."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from dcp_inspect.findings import Finding
from dcp_inspect.keys.matching import Parts, ancestors
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import EXPORT, Load
from dcp_inspect.preflight.repair.search import Repair
from dcp_inspect.preflight.unmatched.renamed import how_to_rename
from dcp_inspect.wording import quoted, some

_PARAMETRIZED = re.compile(r"\bparametrizations\.(\w+)\..*")  # stands for one weight


class _Cause(NamedTuple):
    hint: str
    fix: str
    is_filled_by_tie: bool = False


def review_missing(
    load: Load, repair: Repair, keys: Sequence[str], unread: Sequence[str]
) -> Iterator[Finding]:
    """`unread` are the saved keys that nothing else accounts for."""
    causes = _Causes(load, repair, unread)
    for key in keys:
        if key in repair.by_key and key not in causes.renamed_from:
            continue  # the edit's own finding tells of it
        cause = causes.of(key)
        severity = load.target.lacking([] if cause.is_filled_by_tie else [key])
        if not load.target.partial:
            effect = "makes the load raise"
        elif cause.is_filled_by_tie:
            effect = "is filled through its tie"
        elif severity == "warning":
            effect = "keeps its present value"
        else:
            effect = "is left without a value"
        message = f"The checkpoint lacks {quoted(key)}, which {effect}. {cause.hint}".rstrip()
        yield CODES.finding("key-missing", message, cause.fix, key, severity=severity)


class _Causes:
    """Each table is made once, when the first key needs it."""

    def __init__(self, load: Load, repair: Repair, unread: Sequence[str]) -> None:
        self._load, self._repair, self._unread = load, repair, unread
        self.renamed_from = {new: old for old, new in repair.matches.rename.items()}

    def of(self, key: str) -> _Cause:
        """The first cause that applies is the most certain."""
        load, ties = self._load, self._repair.matches.ties
        if key in self.renamed_from:
            saved = load.source[self.renamed_from[key]]
            return _Cause(f"It is saved as {quoted(saved)}.", how_to_rename(self._repair))
        if key in ties:
            return _Cause(f"It may be saved as {some(ties[key])}.", "Choose a rename.")
        for parent in ancestors(key):
            if parent in load.source and load.tensor(parent) is None:
                return _Cause(
                    f"{quoted(parent)} is saved as one object, as flatten_state_dict=False does.",
                    f"Put None at {quoted(parent)} in the target, and take what the load puts "
                    "there.",
                )
        if key in self._saved_branches:
            return _Cause(
                "It is one entry in the target, and several in the checkpoint.",
                "Give the target the same nested entries: state_dict(keys) shows them.",
            )
        if key in self._keys_of_other_ranks:
            return _Cause("Another rank saved it, but this one will not see that.", EXPORT)
        return self._cause_in_the_target(key)

    def _cause_in_the_target(self, key: str) -> _Cause:
        """Nothing in the checkpoint is this key."""
        wanted, planner = self._load.wanted[key], self._repair.renamed.partial_planner
        if key in self._loaded_twins:
            return _Cause(
                f"It is tied to {quoted(self._loaded_twins[key])}.",
                f"Load with {planner}. After to_empty, tie them again.",
                is_filled_by_tie=True,
            )
        neighbours = self._unread_weights.get(_surroundings(key)) if wanted.shape else None
        if neighbours:
            return _Cause(
                f"Nothing reads {some(neighbours, 3)} beside it, which may hold its values in "
                "another form.",
                "If so, convert them in ckpt.state_dict(lazy=True): a partial load would not use "
                "them. If it is new, remove it from the target.",
            )
        if wanted.is_meta:
            return _Cause(
                "It is on the meta device, so a partial load gives it whatever was in memory.",
                "If it is new, initialize it on a real device, and load with "
                "allow_partial_load=True.",
            )
        fix = f"If it is new, remove it from the target, or keep its present value with {planner}."
        return _Cause("", fix)

    @cached_property
    def _saved_branches(self) -> set[str]:
        branches: set[str] = set()
        for key in self._load.unread:
            branches.update(ancestors(key))
        return branches

    @cached_property
    def _keys_of_other_ranks(self) -> set[str]:
        load = self._load
        return set() if load.everything is load.index else set(load.everything.keys)

    @cached_property
    def _loaded_twins(self) -> dict[str, str]:
        """For each tied key, one that shares its memory and does get a value."""
        twins = {}
        for tied in self._load.target.ties:
            loaded = [key for key in tied if key in self._load.source or key in self.renamed_from]
            if loaded:
                twins.update(dict.fromkeys(tied, loaded[0]))
        return twins

    @cached_property
    def _unread_weights(self) -> dict[Parts, list[str]]:
        """The model's unread tensors, by their surroundings."""
        weights = defaultdict(list)
        roles = tensor_roles(self._load.index) if self._unread else {}
        for key in self._unread:
            if roles.get(self._load.source.get(key, "")) == "model":
                weights[_surroundings(key)].append(key)
        return weights


def _surroundings(key: str) -> Parts:
    """A key's layer or, if it is in none, the module around its own."""
    around = unwrapped(_PARAMETRIZED.sub(r"\1", key))[:-2]
    for place, part in enumerate(around):
        if part.isdecimal():
            return around[: place + 1]
    return around
