"""Findings about the rename that was found: that it is needed, and where it is in doubt."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from dcp_inspect.findings import Finding
from dcp_inspect.keys.matching import Change, changes, roots
from dcp_inspect.keys.optimizer_keys import is_of_optimizer
from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.repair.search import RUN_THE_EDIT, Repair
from dcp_inspect.wording import counted, quoted, some

_USE_THE_PLANNER = "Load with planner=dcp_inspect.RenamingPlanner(report.rename)."
_RULES_SHOWN = 4
_CHOICES_SHOWN = 3


def review_rename(load: Load, repair: Repair, rules: Sequence[str]) -> Iterator[Finding]:
    if repair.matches.rename:
        yield _rename_needed(repair, rules)
        yield from _review_lone_modules(load, repair.matches.rename)
    if repair.matches.ties:
        yield _ambiguous(repair.matches.ties)


def how_to_rename(repair: Repair) -> str:
    """An edit's lines apply the rename too."""
    return RUN_THE_EDIT if repair.steps else _USE_THE_PLANNER


def _rename_needed(repair: Repair, rules: Sequence[str]) -> Finding:
    shown = "; ".join(rules[:_RULES_SHOWN])
    if len(rules) > _RULES_SHOWN:
        shown += "; …"
    left = len(repair.renamed.missing)
    rest = f"{counted(left, 'key')} would still be missing" if left else "none is then missing"
    message = f"The checkpoint has {counted(len(repair.matches.rename), 'key')} under other names"
    return CODES.finding("rename-needed", f"{message} ({shown}); {rest}.", how_to_rename(repair))


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def _review_lone_modules(load: Load, rename: Mapping[str, str]) -> Iterator[Finding]:
    """One module with a new name looks just like a new module, such as a fresh head."""
    if not load.matched and len(set(map(_module, load.wanted))) == 1:
        return  # the target is only that module
    # For each replacement, the first saved key of each module that undergoes it.
    examples: dict[Change, dict[str, str]] = defaultdict(dict)
    for saved, key in rename.items():
        if is_of_optimizer(key):
            continue
        for change in changes(unwrapped(saved), unwrapped(key)):
            if change.replaces:
                examples[change].setdefault(_module(key), saved)
    lone: dict[str, None] = {}
    for by_module in examples.values():
        if len(by_module) == 1:
            lone.update(dict.fromkeys(by_module.values()))
    for saved in lone:
        yield CODES.finding(
            "rename-uncertain",
            f"The rename takes {quoted(rename[saved])} from {quoted(saved)}, on no more evidence "
            "than that both are left over and have the same shape. No other module follows that "
            "rule.",
            "If they are different things, leave that module out of the rename and of the target.",
            rename[saved],
        )


def _ambiguous(ties: Mapping[str, list[str]]) -> Finding:
    key, sources = next(iter(ties.items()))
    if len(sources) > 1:
        pairs = [(source, key) for source in sources]
        choice = f"{quoted(key)} could come from {some(sources)}"
    else:
        (source,) = sources
        destinations = [other for other in ties if source in ties[other]]
        pairs = [(source, destination) for destination in destinations]
        choice = f"{quoted(source)} could go to {some(destinations)}"
    # To name only one would be the very guess that was refused.
    options = [_prefix_change(*pair) for pair in pairs[:_CHOICES_SHOWN]]
    if len(pairs) > _CHOICES_SHOWN:
        options.append("…")
    return CODES.finding(
        "rename-ambiguous",
        f"{counted(len(ties), 'key')} with equally good matches got no rename: {choice}.",
        f"Choose the right one, with a rename that turns the prefix {' or '.join(options)}. Pass "
        "it as rename= here, and to RenamingPlanner.",
        key,
    )


def _prefix_change(saved: str, key: str) -> str:
    old, new = roots(tuple(saved.split(".")), tuple(key.split(".")))
    return f"{quoted('.'.join([*old, '']))} into {quoted('.'.join([*new, '']))}"
