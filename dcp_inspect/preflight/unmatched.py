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
from dcp_inspect.preflight.edits import Repair
from dcp_inspect.preflight.load import EXPORT, Explained, Load
from dcp_inspect.preflight.optimizers import review_optimizers
from dcp_inspect.wording import byte_size, counted, quoted, rank_list, some

_APPLY = "Load with planner=dcp_inspect.RenamingPlanner(report.rename)."
_WHATEVER_THE_NAMES = ("optimizer-state-unread", "parameter-group-mismatch")

_PARAMETRIZED = re.compile(r"\bparametrizations\.(\w+)\..*")  # stands for one weight
_RANK = re.compile(r"(?<![a-z])(?P<group>[a-z]{1,2}p_?|local_?)?rank(?:s|_id)?[_.-]?(?P<n>\d{1,7})")
# Any other number is a rank's only if each rank wrote the keys with its own, and is no layer's.
_NUMBER = re.compile(r"(?<!\d)(?P<n>\d{1,7})(?!\d)")
_TRAINED = re.compile(r"weight|bias|param_groups|(?:^|\.)(?:model|layers|experts|optim\w*)\.")
_SAME_RANKS = (
    "Resume on the old number of ranks, or leave these keys out of the target and rebuild that "
    "state: read(key) gives each old rank's."
)

_Families = dict[str, dict[int, list[str]]]
"""A key up to its number -> the number -> the keys"""


def ancestors(key: str) -> Iterator[str]:
    """'a.b' and 'a', for 'a.b.c'."""
    at = len(key)
    while (at := key.rfind(".", 0, at)) > 0:
        yield key[:at]


def review_unmatched(load: Load, repair: Repair, rules: Sequence[str]) -> Iterator[Finding]:
    """`rules` tells the repair's rename in words."""
    matches = repair.matches
    yield from _review_names(load, repair, rules)
    repaired = load.after(matches.rename)
    # These have a counterpart, so that they are not lost, whatever else they look like.
    placed = {*matches.ties, *matches.misfits, *matches.misfits.values(), *repair.by_key}
    placed.update(*matches.ties.values(), *(edit.used for edit in repair.edits))
    explained: set[str] = set()
    optimizers = review_optimizers(repaired, with_groups=not repair.regroups)
    for finding, covered in (*optimizers, *_review_ranks(repaired)):
        if placed.isdisjoint(covered) or finding.code in _WHATEVER_THE_NAMES:
            yield finding
            explained.update(covered)
    unread = [key for key in repaired.unread if key not in explained and key not in placed]
    missing = [key for key in load.missing if key not in explained]
    yield from _review_missing(load, missing, repair, unread)
    yield from _review_unread(repaired, unread)


def _review_names(load: Load, repair: Repair, rules: Sequence[str]) -> Iterator[Finding]:
    """What is to be said of the names as a whole."""
    matches = repair.matches
    if matches.rename:
        left = len(load.after(matches.rename).missing)
        changes = "; ".join(rules[:4]) + ("; …" if rules[4:] else "")
        rest = f"{counted(left, 'key')} would still be missing" if left else "none is then missing"
        message = f"The checkpoint has {counted(len(matches.rename), 'key')} under other names"
        yield CODES.finding("rename-needed", f"{message} ({changes}); {rest}.", _renaming(repair))
        yield from _uncertain(load, matches.rename)
    if matches.ties:
        yield _ambiguous(matches.ties)
    if not load.matched:
        yield _nothing_matches(load)
    whole = [key for key in load.missing if key not in load.target.entries]
    if whole and (split := set(whole) & {a for key in load.unread for a in ancestors(key)}):
        yield _fallback(load, sorted(split))


def _renaming(repair: Repair) -> str:
    return repair.fix if repair.lines else _APPLY


def _uncertain(load: Load, rename: Mapping[str, str]) -> Iterator[Finding]:
    """One module with a new name looks just like a new module, such as a fresh head."""
    modules: dict[object, dict[str, tuple[str, str]]] = defaultdict(dict)
    for saved, key in rename.items():
        of_optimizer = ".state." in f".{key}" or "param_groups" in key
        for edit in () if of_optimizer else edits(unwrapped(saved), unwrapped(key)):
            if all(edit):
                modules[edit].setdefault(key.rpartition(".")[0], (saved, key))
    is_everything = not load.matched and len({key.rpartition(".")[0] for key in load.wanted}) == 1
    lone = (next(iter(found.values())) for found in modules.values() if len(found) == 1)
    for saved, key in () if is_everything else dict.fromkeys(lone):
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


def _fallback(load: Load, split: list[str]) -> Finding:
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
    return CODES.finding("flattening-fallback", message, fix)


def _review_missing(
    load: Load, keys: Sequence[str], repair: Repair, unread: Sequence[str]
) -> Iterator[Finding]:
    matches, beside = repair.matches, _near(load, unread) if keys else {}
    sources = {new: old for old, new in matches.rename.items()}
    branches = {parent for key in load.unread for parent in ancestors(key)} if load.missing else ()
    elsewhere = () if load.everything is load.index else set(load.everything.keys)
    planner = load.after(matches.rename).partial_planner
    for key in keys:
        severity = load.target.lacking([key])
        effect = "keeps its present value" if severity == "warning" else "is left without a value"
        objects = (p for p in ancestors(key) if p in load.source and load.tensor(p) is None)
        if key in sources:
            hint, fix = f" It is saved as {quoted(load.source[sources[key]])}.", _renaming(repair)
        elif edit := repair.by_key.get(key):
            hint, fix = f" {edit.reason}", repair.fix_for(edit)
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
        if not hollow.isdisjoint(ancestors(key)):
            groups["hollow", ""].append(key)
        elif _RANK.search(key.lower()) or key.startswith(whole):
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


def _review_ranks(load: Load) -> Iterator[Explained]:
    """Keys that carry a rank's number, when the number of ranks has changed."""
    wanted, everything = _families(load.wanted), load.everything
    saved = (
        _families(load.source if everything is load.index else everything.keys) if wanted else {}
    )
    for stem, own in wanted.items():
        old = saved.get(stem, {})
        named = _RANK.search(f"{stem.lower()}0")
        one_each = len(old) == everything.world_size
        # Ranks count from 0, which the rank of a low-rank adapter does not.
        if 0 not in old or not (named or (one_each and _is_per_rank(load, own, old))):
            continue
        keys = [key for side in (own, old) for numbered in side.values() for key in numbered]
        keys = [key for key in keys if (key in load.wanted) != (key in load.source)]
        of_world = not (named and named["group"]) and (one_each or everything.world_size == 1)
        if finding := _changed(load, own, max(old) + 1, of_world):
            yield Explained(finding, keys)


def _families(keys: Iterable[str]) -> _Families:
    families: _Families = defaultdict(lambda: defaultdict(list))
    for key in keys:
        lowered = key.lower()
        found = _RANK.search(lowered) or (not _TRAINED.search(lowered) and _NUMBER.search(lowered))
        if found and len(lowered) == len(key):
            families[key[: found.start("n")]][int(found["n"])].append(key)
    return families


def _is_per_rank(load: Load, own: dict[int, list[str]], old: dict[int, list[str]]) -> bool:
    if len(old) == 1 or (load.target.world_size and own.keys() != {load.target.rank}):
        return False
    return all(
        item.rank == number
        for number, keys in old.items()
        for item in load.everything.items(load.source.get(keys[0], keys[0]))
    )


def _changed(load: Load, own: dict[int, list[str]], count: int, of_world: bool) -> Finding | None:
    """`count` is how many ranks the saved keys tell of: all, or a group, as with dp_rank."""
    highest, world, writers = max(own), load.target.world_size, load.everything.world_size or 0
    old_world = count if of_world else max(count, writers)
    if world is None and len(own) <= highest < count:
        return None  # one rank's target, looked at outside its job
    new_world = max(world or 0, highest + 1)
    if highest < count and new_world in (old_world, count, writers if world else 0):
        return None
    bound = "at least " if new_world != world and len(own) <= highest else ""
    fails = highest >= count or (of_world and new_world > count)
    if fails:
        effect = f"The load fails on {rank_list(range(count, new_world))}, for want of a key."
    elif of_world or new_world < count:
        effect = f"The state of {rank_list(range(new_world, count))} is silently dropped."
    else:
        effect = "Unless that group has kept its size, keys will be missing or silently dropped."
    return CODES.finding(
        "world-size-changed",
        f"Keys such as {quoted(own[highest][0])} carry a rank number, and are saved for "
        f"{rank_list(range(count))}. The world size was {old_world} and is now {bound}{new_world}. "
        f"{effect}",
        _SAME_RANKS,
        own[highest][0],
        severity="error" if fails and not load.target.partial else "warning",
    )
