"""Find what would make a load right: edits of the saved values, and a rename of the other keys.

`report.py` calls `find_repair`. Each neighbouring module finds one kind of edit.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from dcp_inspect.findings import Finding
from dcp_inspect.keys.matching import Matches
from dcp_inspect.keys.optimizer_keys import members
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.repair.adapters import adapter_edits
from dcp_inspect.preflight.repair.joins import join_edits
from dcp_inspect.preflight.repair.operations import (
    AddToGroup,
    Edit,
    EmptyGroup,
    Join,
    Split,
    Step,
)
from dcp_inspect.preflight.repair.quantized import scale_edits
from dcp_inspect.preflight.repair.rename import find_rename
from dcp_inspect.preflight.repair.script import script
from dcp_inspect.preflight.repair.shapes import head_edits, shape_edits

RUN_THE_EDIT = "Run the lines of report.edit, with `dest` a new folder, and load that."


@dataclass(frozen=True)
class Repair:
    edits: Sequence[Edit]  # in the order in which their steps must run
    matches: Matches
    renamed: Load  # with the rename of `matches` applied

    @cached_property
    def by_key(self) -> dict[str, Edit]:
        """The edit that makes each key of the target."""
        edits = {}
        for edit in self.edits:
            edits.update(dict.fromkeys(edit.made, edit))
        return edits

    @cached_property
    def steps(self) -> list[Step]:
        """Only an edit that is certain enough has one."""
        return [edit.step for edit in self.edits if edit.step]

    @cached_property
    def regroups(self) -> bool:
        """Whether the steps change which parameters there are."""
        return any(isinstance(step.operation, Join | Split) for step in self.steps)

    @cached_property
    def assumptions(self) -> list[str]:
        return list(dict.fromkeys(edit.advice for edit in self.edits if edit.step and edit.advice))

    def lines(self) -> str:
        if not self.steps:
            return ""
        steps = list(self.steps)
        if self.regroups:
            steps += _parameter_lists(self.renamed)
        renames = any(key != saved for key, saved in self.renamed.source.items())
        return script(steps, renames)

    def findings(self) -> Iterator[Finding]:
        for edit in self.edits:
            fix = f"{RUN_THE_EDIT} {edit.advice}".rstrip() if edit.step else edit.advice
            yield CODES.finding(edit.code, edit.reason, fix, edit.made[0])


def find_repair(load: Load) -> Repair:
    matches = find_rename(load)
    joins = join_edits(load, matches.rename)
    if joins:
        # What is left beside them may pair only now.
        matches = find_rename(load, excluded=_made(joins) | _used(joins))
    # The key of the target that each saved key's values would go to.
    destinations = {key: key for key in load.matched} | matches.rename
    for join in joins:
        destinations.update(dict.fromkeys(join.used, join.made[0]))

    merges = list(adapter_edits(load, destinations, matches))
    # A rename that loads the base weight alone would discard the fine-tune.
    matches = matches.without(_used(merges))
    edits = [*scale_edits(load, destinations), *merges, *joins, *shape_edits(load, matches.misfits)]
    heads = list(head_edits(load, destinations, _made(edits)))
    matches = matches.without(_made(heads))
    return Repair(edits + heads, matches, load.after(matches.rename))


def _made(edits: Iterable[Edit]) -> set[str]:
    return set().union(*(edit.made for edit in edits))


def _used(edits: Iterable[Edit]) -> set[str]:
    return set().union(*(edit.used for edit in edits))


def _parameter_lists(load: Load) -> list[Step]:
    """An optimizer's groups must list the parameters under their new names."""
    steps = []
    count = 0
    for prefix, groups in load.target.groups.items():
        for number, names in members(groups).items():
            key = load.source.get(f"{prefix}param_groups.{number}.params")
            is_named = all(type(name) is str for name in names)
            if key and is_named and load.objects.get(key) != names:
                steps.append(Step(EmptyGroup(count), [key]))
                steps += [Step(AddToGroup(count), [name]) for name in names]
                count += 1
    return steps
