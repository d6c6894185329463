"""Missing and unread keys: why they are, and what would cure it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from dcp_inspect.findings import Finding
from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.matching import edits, roots
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import EXPORT, Load
from dcp_inspect.preflight.optimizers.state import review_optimizers
from dcp_inspect.preflight.rank_keys import names_a_rank, review_ranks
from dcp_inspect.preflight.repair.search import RUN_THE_EDIT, Repair
from dcp_inspect.wording import byte_size, counted, quoted, some

_APPLY = "Load with planner=dcp_inspect.RenamingPlanner(report.rename)."
_WHATEVER_THE_NAMES = ("optimizer-state-unread", "parameter-group-mismatch")

_PARAMETRIZED = re.compile(r"\bparametrizations\.(\w+)\..*")  # stands for one weight


def _ancestors(key: str) -> Iterator[str]:
    """'a.b' and 'a', for 'a.b.c'."""
    at = len(key)
    while (at := key.rfind(".", 0, at)) > 0:
        yield key[:at]


def _branches(keys: Iterable[str]) -> set[str]:
    return {parent for key in keys for parent in _ancestors(key)}


def review_unmatched(load: Load, repair: Repair, rules: Sequence[str]) -> Iterator[Finding]:
    """`rules` tells the repair's rename in words."""
    matches = repair.matches
    repaired = repair.renamed
    if matches.rename:
        yield _rename_needed(repair, rules, len(repaired.missing))
        yield from _uncertain(load, matches.rename)
    if matches.ties:
        yield _ambiguous(matches.ties)
    if not load.matched:
        yield _nothing_matches(load)
    yield from _review_flattening(load)
    # These have a counterpart, so that they are not lost, whatever else they look like.
    placed = {*matches.ties, *matches.misfits, *matches.misfits.values(), *repair.by_key}
    placed.update(*matches.ties.values(), *(edit.used for edit in repair.edits))
    explained: set[str] = set()
    optimizers = review_optimizers(repaired, with_groups=not repair.regroups)
    for finding, covered in (*optimizers, *review_ranks(repaired)):
        if placed.isdisjoint(covered) or finding.code in _WHATEVER_THE_NAMES:
            yield finding
            explained.update(covered)
    unread = [key for key in repaired.unread if key not in explained and key not in placed]
    missing = [key for key in load.missing if key not in explained]
    if missing:
        yield from _review_missing(load, missing, repair, unread, repaired.partial_planner)
    yield from _review_unread(repaired, unread)


def _rename_needed(repair: Repair, rules: Sequence[str], left: int) -> Finding:
    changes = "; ".join(rules[:4]) + ("; …" if rules[4:] else "")
    rest = f"{counted(left, 'key')} would still be missing" if left else "none is then missing"
    message = f"The checkpoint has {counted(len(repair.matches.rename), 'key')} under other names"
    return CODES.finding("rename-needed", f"{message} ({changes}); {rest}.", _renaming(repair))


def _renaming(repair: Repair) -> str:
    return RUN_THE_EDIT if repair.steps else _APPLY


def _uncertain(load: Load, rename: Mapping[str, str]) -> Iterator[Finding]:
    """One module with a new name looks just like a new module, such as a fresh head."""
    if not load.matched and len({key.rpartition(".")[0] for key in load.wanted}) == 1:
        return  # the target is only that module
    modules: dict[object, dict[str, tuple[str, str]]] = defaultdict(dict)
    for saved, key in rename.items():
        if not optimizer_keys.is_of_optimizer(key):
            for replacement in filter(all, edits(unwrapped(saved), unwrapped(key))):
                modules[replacement].setdefault(key.rpartition(".")[0], (saved, key))
    lone = (next(iter(found.values())) for found in modules.values() if len(found) == 1)
    for saved, key in dict.fromkeys(lone):
        yield CODES.finding(
            "rename-uncertain",
            f"The rename takes {quoted(key)} from {quoted(saved)}, on no more evidence than that "
            "both are left over and have the same shape. No other module follows that rule.",
            "If they are different things, leave that module out of the rename and of the target.",
            key,
        )


def _ambiguous(ties: Mapping[str, list[str]]) -> Finding:
    key, saved = next(iter(ties.items()))
    if len(saved) > 1:
        pairs = [(source, key) for source in saved]
        choice = f"{quoted(key)} could come from {some(saved)}"
    else:
        pairs = [(saved[0], other) for other, sources in ties.items() if saved[0] in sources]
        choice = f"{quoted(saved[0])} could go to {some([new for _, new in pairs])}"
    # To name only one would be the very guess that was refused.
    options = " or ".join(_prefix_change(*pair) for pair in pairs[:3]) + " or …" * bool(pairs[3:])
    return CODES.finding(
        "rename-ambiguous",
        f"{counted(len(ties), 'key')} with equally good matches got no rename: {choice}.",
        f"Choose the right one, with a rename that turns the prefix {options}. Pass it as rename= "
        "here, and to RenamingPlanner.",
        key,
    )


def _prefix_change(saved: str, key: str) -> str:
    both = roots(tuple(saved.split(".")), tuple(key.split(".")))
    return " into ".join(quoted("".join(f"{part}." for part in root)) for root in both)


def _nothing_matches(load: Load) -> Finding:
    wanted = f"wants {some(load.wanted, 2)}" if load.wanted else "has no entries"
    return CODES.finding(
        "nothing-matches",
        f"No key matches, so nothing can be loaded. The target {wanted}, and the checkpoint has "
        f"{some(load.source, 2) or 'none'}.",
        "Nest and name the target as the state was saved. torch fills only what the target has.",
    )


def _review_flattening(load: Load) -> Iterator[Finding]:
    dicts = {key for key in load.missing if key not in load.target.entries}
    split = sorted(dicts & _branches(load.unread)) if dicts else []
    if not split:
        return
    idle = [key for key in load.matched if key in load.target.idle_keys]
    if idle:
        cause = f"this rank has no shard of {some(idle, 2)}"
        fix = "Load with DefaultLoadPlanner(flatten_sharded_tensors=False)."
    else:
        whole = [key for key in load.matched if key not in load.target.entries]
        cause = f"{some(whole, 2)} is saved as one object where the target has a dict"
        fix = "Put None in place of that dict."
    message = (
        f"Because {cause}, torch takes this for a checkpoint of torch 2.3. It then asks for "
        f"{some(split, 3)} whole, and not entry by entry as saved."
    )
    yield CODES.finding("flattening-fallback", message, fix)


def _review_missing(
    load: Load, keys: Sequence[str], repair: Repair, unread: Sequence[str], planner: str
) -> Iterator[Finding]:
    matches, beside = repair.matches, _near(load, unread)
    sources = {new: old for old, new in matches.rename.items()}
    branches = _branches(load.unread)
    elsewhere = () if load.everything is load.index else set(load.everything.keys)
    for key in keys:  # the first cause that applies is the most certain
        severity = load.target.lacking([key])
        effect = "keeps its present value" if severity == "warning" else "is left without a value"
        objects = (p for p in _ancestors(key) if p in load.source and load.tensor(p) is None)
        if key in sources:
            hint, fix = f" It is saved as {quoted(load.source[sources[key]])}.", _renaming(repair)
        elif key in repair.by_key:
            continue  # the edit's own finding tells of it
        elif key in matches.ties:
            hint, fix = f" It may be saved as {some(matches.ties[key])}.", "Choose a rename."
        elif (parent := next(objects, None)) is not None:
            hint = f" {quoted(parent)} is saved as one object, as flatten_state_dict=False does."
            fix = f"Put None at {quoted(parent)} in the target, and take what the load puts there."
        elif key in branches:
            hint = " It is one entry in the target, and several in the checkpoint."
            fix = "Give the target the same nested entries: state_dict(keys) shows them."
        elif key in elsewhere:
            hint, fix = " Another rank saved it, but this one will not see that.", EXPORT
        elif twins := [
            k for k in load.target.tied_to.get(key, ()) if k in load.source or k in sources
        ]:
            hint, severity = f" It is tied to {quoted(twins[0])}.", load.target.lacking([])
            effect = "is filled through its tie"
            fix = f"Load with {planner}. After to_empty, tie them again."
        elif load.wanted[key].shape and (others := beside.get(_surroundings(key))):
            hint = (
                f" Nothing reads {some(others, 3)} beside it, which may hold its values in another "
                "form."
            )
            fix = (
                "If so, convert them in ckpt.state_dict(lazy=True): a partial load would not use "
                "them. If it is new, remove it from the target."
            )
        elif key in load.target.entries and load.target.entries[key].is_meta:
            hint = " It is on the meta device, so a partial load gives it whatever was in memory."
            fix = (
                "If it is new, initialize it on a real device, and load with "
                "allow_partial_load=True."
            )
        else:
            hint = ""
            fix = (
                "If it is new, remove it from the target, or keep its present value with "
                f"{planner}."
            )
        effect = effect if load.target.partial else "makes the load raise"
        message = f"The checkpoint lacks {quoted(key)}, which {effect}.{hint}"
        yield CODES.finding("key-missing", message, fix, key, severity=severity)


def _surroundings(key: str) -> tuple[str, ...]:
    """A key's layer or, if it is in none, the module around its own."""
    parts = unwrapped(_PARAMETRIZED.sub(r"\1", key))
    layers = (parts[: at + 1] for at, part in enumerate(parts[:-2]) if part.isdecimal())
    return next(layers, parts[:-2])


def _near(load: Load, unread: Sequence[str]) -> dict[tuple[str, ...], list[str]]:
    """The model's unread tensors, by their surroundings."""
    found, roles = defaultdict(list), tensor_roles(load.index) if unread else {}
    for key in unread:
        if roles.get(load.source.get(key, "")) == "model":
            found[_surroundings(key)].append(key)
    return found


def _review_unread(load: Load, keys: Sequence[str]) -> Iterator[Finding]:
    """To skip a whole branch or optimizer is normal. To skip a part of one may not be."""
    if not keys:
        return
    roles = tensor_roles(load.index)
    loads_model = any(roles.get(load.source[key]) == "model" for key in load.matched)
    entered = {key.partition(".")[0] for key in load.matched if "." in key}
    skipped = optimizer_keys.prefixes(keys) - optimizer_keys.prefixes(load.matched)
    whole = tuple(prefix + part for prefix in skipped for part in ("state.", "param_groups"))
    hollow = set(load.target.empty_dicts)
    groups = defaultdict(list)
    for key in keys:
        is_model = roles.get(load.source[key]) == "model" or key.endswith("_extra_state")
        if not hollow.isdisjoint(_ancestors(key)):
            groups["hollow", ""].append(key)
        elif names_a_rank(key) or key.startswith(whole):
            groups["apart", ""].append(key)
        elif is_model and loads_model:
            groups["inside", ""].append(key)
        elif "." in key and key.partition(".")[0] in entered:
            # One finding for each kind of entry, so that each is named.
            groups["inside", re.sub(r"\d+", "", key.rpartition(".")[2])].append(key)
        else:
            groups["apart", ""].append(key)
    for (group, _), members in groups.items():
        yield _unread(load, group, members)


def _unread(load: Load, group: str, keys: list[str]) -> Finding:
    amount = f"{counted(len(keys), 'saved key')} ({byte_size(sum(map(load.nbytes, keys)))})"
    if group == "apart":
        branches = sorted({key.partition(".")[0] for key in keys})
        message = f"The target does not ask for {amount}, in {some(branches)}."
        return CODES.finding("keys-skipped", message, "")
    cause, fix = (
        "inside a branch that is loaded",
        "To restore them, give the target an entry for each.",
    )
    if group == "hollow":
        cause = "where the target has an empty dict"
    elif keys[0].endswith(".initial_lr"):
        fix = (
            "Create the learning rate scheduler before the load. It adds that entry, and needs it."
        )
    subject = "This rank will not" if (load.target.world_size or 1) > 1 else "Nothing will"
    message = f"{subject} read {amount} {cause}: {some(keys)}."
    return CODES.finding("keys-unread", message, fix, keys[0])
