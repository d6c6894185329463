"""Saved values that would be right for the target after an edit, and the fix that makes it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from dcp_inspect.findings import Finding
from dcp_inspect.keys.matching import Matches
from dcp_inspect.keys.optimizer_keys import members
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.repair.adapters import adapter_edits
from dcp_inspect.preflight.repair.joins import find_joins
from dcp_inspect.preflight.repair.quantized import scale_edits
from dcp_inspect.preflight.repair.rename import find_rename
from dcp_inspect.preflight.repair.script import Edit, Statement, script
from dcp_inspect.preflight.repair.shapes import head_edits, shape_edits


@dataclass(frozen=True)
class Repair:
    """What would make a load right: edits, and then the rename of the keys that they leave."""

    edits: Sequence[Edit]
    matches: Matches
    lines: str  # empty if no edit is certain enough to be written out

    @cached_property
    def by_key(self) -> dict[str, Edit]:
        return {key: edit for edit in self.edits for key in edit.made}

    @cached_property
    def regroups(self) -> bool:
        return _regroups(self.edits)

    @cached_property
    def fix(self) -> str:
        """One text for all findings, so that following any of them cures them all."""
        notes = dict.fromkeys(edit.advice for edit in self.edits if edit.statement and edit.advice)
        start = "Run these lines, with `dest` a new folder, and load that."
        return f"{' '.join([start, *notes])}\n{self.lines}"

    def fix_for(self, edit: Edit) -> str:
        return self.fix if edit.statement else edit.advice

    def findings(self) -> Iterator[Finding]:
        for edit in self.edits:
            yield CODES.finding(edit.code, edit.reason, self.fix_for(edit), edit.made[0])


def find_repair(load: Load) -> Repair:
    matches = find_rename(load)
    if joins := find_joins(load, matches.rename):
        # What is left beside them may pair only now.
        matches = find_rename(load, {key for edit in joins for key in (*edit.made, *edit.used)})
    destinations = {key: key for key in load.matched} | matches.rename
    destinations |= {key: edit.made[0] for edit in joins for key in edit.used}
    merges = list(adapter_edits(load, destinations, matches))
    # A rename that loads the base weight alone would discard the fine-tune.
    matches = matches.without({key for edit in merges for key in edit.used})
    # In the order in which their lines must run.
    edits = [*scale_edits(load, destinations), *merges, *joins, *shape_edits(load, matches.misfits)]
    heads = list(head_edits(load, destinations, {key for edit in edits for key in edit.made}))
    matches = matches.without({key for edit in heads for key in edit.made})
    return Repair(edits + heads, matches, _lines(load.after(matches.rename), edits + heads))


def _lines(renamed: Load, edits: Sequence[Edit]) -> str:
    statements = [edit.statement for edit in edits if edit.statement]
    if not statements:
        return ""
    if _regroups(edits):
        statements += _parameter_lists(renamed)
    return script(statements, renames=any(new != old for new, old in renamed.source.items()))


def _regroups(edits: Sequence[Edit]) -> bool:
    return any(e.statement and e.code in ("weights-fused", "weights-stacked") for e in edits)


def _parameter_lists(load: Load) -> Iterator[Statement]:
    """An optimizer's groups must list the parameters under their new names."""
    lists = (
        (load.source.get(f"{prefix}param_groups.{number}.params"), names)
        for prefix, groups in load.target.groups.items()
        for number, names in members(groups).items()
    )
    for count, (key, names) in enumerate(lists):
        if key and load.objects.get(key) != names and all(type(name) is str for name in names):
            yield Statement(f"group_{count} = state[{{0}}] = []", [key])
            yield from (Statement(f"group_{count}.append({{0}})", [name]) for name in names)
