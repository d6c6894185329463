"""Put the checks together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from dcp_inspect.findings import Finding, Outcome
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.selecting import Rename, renamed
from dcp_inspect.preflight import dialects, keys, stored
from dcp_inspect.preflight.edits import Rule, rules
from dcp_inspect.preflight.matching import Matches
from dcp_inspect.preflight.optimizer_keys import PARAMETER_LISTS, Groups, parameter_groups
from dcp_inspect.preflight.optimizers import review_optimizers
from dcp_inspect.preflight.ranks import review_ranks
from dcp_inspect.preflight.records import Load, Shape, Target, Wanted
from dcp_inspect.preflight.rename import find_rename
from dcp_inspect.preflight.tensors import compare
from dcp_inspect.storage.store import Store
from dcp_inspect.wording import byte_size, counted, some


class KeyRow(NamedTuple):
    key: str
    status: str
    loads: bool
    nbytes: int
    saved_key: str | None
    saved_shape: Shape | None
    target_shape: Shape | None
    saved_dtype: str | None
    target_dtype: str | None


@dataclass(frozen=True)
class Prediction:
    outcome: Outcome
    rows: list[KeyRow]
    rename: dict[str, str]
    rules: tuple[Rule, ...]


def predict(store: Store, everything: Index, target: Target, given: Rename) -> Prediction:
    index = dialects.index_for_rank(store, everything, target.rank)
    names = renamed(index.keys, given, {*everything.keys, *index.keys})
    load = Load(index, target, {new: old for old, new in names.items()})
    objects = _read_objects(store, load)
    groups = parameter_groups(objects.values)
    matches = find_rename(load, groups)
    found_rules = rules(matches.rename)
    statuses, faults, failed = _review_matched(store, load, objects)
    findings = (
        *target.findings,
        *dialects.review_dialect(index, target.rank),
        *keys.review_names(load, matches, found_rules),
        *_review_unmatched(load, matches, groups, everything),
        *faults,
    )
    rows = list(_rows(load, statuses, failed, matches, everything))
    rename = {old: matches.rename.get(new, new) for old, new in names.items()}
    rename = {old: new for old, new in rename.items() if old != new}
    outcome = Outcome(
        f"loading {store.quoted()}",
        findings,
        ("keys, shapes and dtypes", "optimizer state", "coverage", "file sizes"),
        tuple(_not_checked(load, objects)),
        tuple(_facts(rows)),
    )
    return Prediction(outcome, rows, rename, rules(rename) if given else found_rules)


def _read_objects(store: Store, load: Load) -> stored.Objects:
    chosen = [load.source[k] for k in load.matched if stored.worth_reading(k, load.wanted[k])]
    if any("param_groups" in key for key in load.target.entries):
        chosen += filter(PARAMETER_LISTS.search, load.index.objects)
    objects = stored.Objects()
    objects.read(store, load.index, dict.fromkeys(chosen))
    return objects


def _review_matched(
    store: Store, load: Load, objects: stored.Objects
) -> tuple[dict[str, str], list[Finding], set[str | None]]:
    """Each shared key's status, the findings about them, and the keys that will not be filled."""
    statuses, findings = {}, []
    for key in load.matched:
        wanted = load.wanted[key]
        statuses[key], finding = compare(key, load.tensor(key), wanted, load.index.world_size)
        findings += [found for found in (wanted.defect, finding) if found]
    fitting = [key for key, status in statuses.items() if status != "shape"]
    findings += stored.review_coverage(load, fitting)
    failed: set[str | None] = set()
    for finding, lost in stored.review_files(store, load, fitting):
        findings.append(finding)
        failed.update(lost)
    present = [key for key in fitting if key not in failed and load.wanted[key].shape is None]
    findings += stored.review_objects(load, present, objects)
    failed.update(finding.key for finding in findings if finding.severity == "error")
    return statuses, findings, failed


def _review_unmatched(
    load: Load, matches: Matches, groups: Mapping[str, Groups], everything: Index
) -> Iterator[Finding]:
    repaired = load.after(matches.rename)
    # These have a counterpart, so that they are not lost, whatever else they look like.
    placed = {*matches.ties, *matches.misfits, *matches.misfits.values()}
    placed.update(*matches.ties.values())
    explained: set[str] = set()
    for finding, covered in (
        *review_optimizers(repaired, groups),
        *review_ranks(repaired, everything),
    ):
        if placed.isdisjoint(covered) or finding.code == "optimizer-state-unread":
            yield finding
            explained.update(covered)
    missing = [key for key in load.missing if key not in explained]
    yield from keys.review_missing(load, missing, matches, everything)
    explained |= placed
    yield from keys.review_unread(repaired, [k for k in repaired.unread if k not in explained])


def _rows(
    load: Load,
    statuses: Mapping[str, str],
    failed: set[str | None],
    matches: Matches,
    everything: Index,
) -> Iterator[KeyRow]:
    sources = {new: old for old, new in matches.rename.items()} | matches.misfits
    for key, wanted in load.wanted.items():
        loads = key in statuses and key not in failed
        source = key if key in statuses else sources.get(key)
        yield _row(load, key, statuses.get(key, "missing"), loads, source, wanted)
    for key in load.unread:
        yield _row(load, key, "unread", False, key, Wanted())
    if everything is not load.index:
        seen = {*load.index.keys, *load.wanted, *load.source}
        others = Load(everything, load.target, {k: k for k in everything.keys if k not in seen})
        yield from (_row(others, key, "unread", False, key, Wanted()) for key in others.source)


def _row(
    load: Load, key: str, status: str, loads: bool, source: str | None, wanted: Wanted
) -> KeyRow:
    if source is None:
        nbytes = prod(wanted.shape or ()) * item_size(wanted.dtype or "")
        return KeyRow(key, status, loads, nbytes, None, None, wanted.shape, None, wanted.dtype)
    tensor = load.tensor(source)
    shape, dtype = (tensor.shape, tensor.dtype) if tensor else (None, None)
    saved = load.nbytes(source), load.source[source]
    return KeyRow(key, status, loads, *saved, shape, wanted.shape, dtype, wanted.dtype)


def _facts(rows: list[KeyRow]) -> Iterator[tuple[str, str]]:
    def amount(chosen: Iterable[KeyRow]) -> str:
        sizes = [row.nbytes for row in chosen]
        return f"{counted(len(sizes), 'key')}, {byte_size(sum(sizes))}"

    yield "loaded", amount(row for row in rows if row.loads)
    yield "skipped", amount(row for row in rows if row.status == "unread")
    if missing := [row for row in rows if row.status == "missing"]:
        yield "missing", amount(missing)
    if failing := [r for r in rows if not r.loads and r.status not in ("missing", "unread")]:
        yield "failing", amount(failing)


def _not_checked(load: Load, objects: stored.Objects) -> Iterator[str]:
    yield "the stored values, which check(deep=True) verifies"
    if load.target.statefuls:
        yield f"what load_state_dict of {some(load.target.statefuls)} does with the values"
    unseen = [
        key
        for key in load.matched
        if stored.worth_reading(key, load.wanted[key])
        and load.tensor(key) is None
        and load.source[key] not in objects.values
    ]
    if unseen:
        yield f"the classes inside {some(unseen)}"
    if (load.target.world_size or 1) > 1:
        yield "other ranks' targets: call preflight on each"
