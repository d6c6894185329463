"""Read every shard of some tensors once, and give each shard and each tensor a verdict.

`stats`, `scan` and the viewer call `survey`. docs/values.md says what each status means.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import reduce
from itertools import chain, islice
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import numpy as np

from dcp_inspect import mention
from dcp_inspect.compare import numbers
from dcp_inspect.compare.copies import copies_differ
from dcp_inspect.compare.numbers import Position
from dcp_inspect.compare.tally import Tally, tally_piece
from dcp_inspect.errors import UNREADABLE, CheckpointError, DamageError, MissingKeyError
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Index, Item, TensorEntry
from dcp_inspect.formats.padding import Padding
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.geometry.selection import moved
from dcp_inspect.keys.selecting import Keys, select
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.values.source import Source
from dcp_inspect.wording import quoted, rank_list, region, some

Health = Literal[
    "damaged",
    "nan",
    "inf",
    "unsupported",
    "copies-differ",
    "zero-shard",
    "zero-tail",
    "denormal",
    "zero",
    "ok",
    "padding",
]
WORST_FIRST: tuple[Health, ...] = get_args(Health)
FAULTS = WORST_FIRST[:3]
# A shard ends in a telling run of zeros if that is long, and follows dense values.
_LEAST_TAIL, _LEAST_HEAD = 64, 16
_PADDING = "Uninitialised padding between parameters, which is not counted."
Kept = TypeVar("Kept")


class Verdict(NamedTuple):
    """Of a shard, which is `item`; or of a tensor, where `item` is the shard to blame."""

    status: Health
    tally: Tally | None
    item: Item | None = None
    first_bad: Position | None = None
    detail: str | None = None
    error: CheckpointError | None = None  # why it has no tally


class Surveyed(NamedTuple):
    key: str
    whole: Verdict
    shards: list[Verdict]  # in the order of the index


def tensor_keys(index: Index, keys: Keys) -> list[str]:
    chosen = select([*index.keys, *index.lost_keys], keys)
    tensors = [key for key in chosen if key not in index.objects]
    if keys is not None and not tensors:
        raise MissingKeyError(
            f"{mention.parameter('keys')} selects only objects ({some(chosen)}), and statistics "
            f"are of tensors. Use {mention.call('read', 'key')} for an object."
        )
    return tensors


def survey(
    reader: Reader, keys: Sequence[str], executor: Executor | None, keep: Callable[[Surveyed], Kept]
) -> list[Kept]:
    """What `keep` makes of each tensor. The verdicts of a million shards are too many to hold."""
    tensors = reader.index.tensors
    stored = [tensors[key] for key in keys if key in tensors]
    units = chain.from_iterable(_units(reader, tensor) for tensor in stored)
    total = sum(map(_bytes_to_read, stored))
    kept, padding = [], Padding(reader.index)
    with scan(_read, units, "Statistics", total, executor) as answers:
        for key in keys:
            shards: list[Verdict] = []
            differing: Any = ()
            if key in tensors:  # and not lost. Its answers come in the order of `_units`
                tensor = tensors[key]
                for unit, tally in islice(answers, len(tensor.chunks)):
                    shards.append(shard_verdict(unit.detail, tally))
                shards = _in_context(shards, tensor, padding)
                if _has_copies(tensor):
                    _, differing = next(answers)
            whole = _tensor_verdict(reader, key, shards, differing)
            kept.append(keep(Surveyed(key, whole, shards)))
    return kept


def _bytes_to_read(tensor: TensorEntry) -> int:
    stored = int(tensor.chunks.numel.sum()) * item_size(tensor.dtype)
    return stored + tensor.nbytes if _has_copies(tensor) else stored


def _in_context(shards: list[Verdict], tensor: TensorEntry, padding: Padding) -> list[Verdict]:
    """Add what only the whole tensor tells about its shards."""
    if not shards:
        return shards
    for at in padding.chunks(tensor):
        if shards[at].tally:
            shards[at] = Verdict("padding", Tally(), shards[at].item, detail=_PADDING)
    return [_with_zero_tail(shard, tensor) for shard in _with_zero_shards(shards)]


def _has_copies(tensor: TensorEntry) -> bool:
    return int(tensor.chunks.numel.sum()) > tensor.numel


def _units(reader: Reader, tensor: TensorEntry) -> Iterator[Unit[Source, Any]]:
    """One for each shard and, if some are copies, one that asks whether these agree."""
    for shard, item in zip(reader.shards(tensor.key), reader.index.items(tensor.key), strict=True):
        yield Unit([shard], item)
    if _has_copies(tensor):
        parts: Unit[Source, Any] = Unit([], [])
        with suppress(*UNREADABLE):  # which the tensor's verdict tells
            source = reader.source(tensor.key)
            parts = Unit(list(source.split(source.boxes)), list(source.boxes))
        yield parts


def _read(unit: Unit[Source, Any], reading: Reading) -> Any:
    """A shard's tally or, for the unit that asks about copies, the boxes where those differ."""
    item = unit.detail
    if not isinstance(item, Item):
        parts = zip(unit.inputs, unit.detail, strict=True)
        return {box for part, box in parts if copies_differ(part, reading)}
    tally, (shard,) = Tally(), unit.inputs
    with numbers.arithmetic():
        for box, raw in numbers.pieces(shard, item.key, reading, item.offsets):
            tally = tally.plus(tally_piece(raw, shard.dtype, box))
    return tally


def shard_verdict(item: Item | None, tally: Tally | CheckpointError) -> Verdict:
    if isinstance(tally, CheckpointError):
        status: Health = "damaged" if isinstance(tally, DamageError) else "unsupported"
        return Verdict(status, None, item, detail=str(tally), error=tally)
    if tally.nan or tally.inf:
        return Verdict("nan" if tally.nan else "inf", tally, item, tally.first_not_finite)
    if tally.mostly_denormal:
        return Verdict("denormal", tally, item, tally.first_denormal)
    return Verdict("zero" if tally.all_zero else "ok", tally, item)


def _with_zero_shards(shards: list[Verdict]) -> list[Verdict]:
    """Zeros are ordinary in a whole tensor, such as a new bias, but not in only some shards."""
    if not any(shard.tally and shard.tally.zeros < shard.tally.numel for shard in shards):
        return shards
    judged = []
    for shard in shards:
        if shard.status == "zero" and shard.item:
            shard = shard._replace(status="zero-shard", first_bad=shard.item.offsets)
        judged.append(shard)
    return judged


def _with_zero_tail(shard: Verdict, tensor: TensorEntry) -> Verdict:
    """Dense values that stop: a copy at a wrong offset, or a buffer filled only in part."""
    tally, item = shard.tally, shard.item
    if shard.status != "ok" or not tally or not item or tally.last_zeros < _LEAST_TAIL:
        return shard
    tail, head = tally.last_zeros, tally.numel - tally.last_zeros
    zeros_in_head = tally.zeros - tail
    is_dense = head >= _LEAST_HEAD and zeros_in_head <= head / 20
    is_long = tail >= tensor.numel / 50 or tail >= tally.numel / 4
    if not (is_dense and is_long):
        return shard
    first = moved(item.offsets, np.unravel_index(head, item.sizes))  # type: ignore[arg-type]
    detail = f"The shard's last {tail:,} of {tally.numel:,} values are zeros, unlike the others."
    return shard._replace(status="zero-tail", first_bad=first, detail=detail)


def _tensor_verdict(reader: Reader, key: str, shards: list[Verdict], differing: Any) -> Verdict:
    """`differing` has the boxes whose copies differ, or is an error that a shard also has."""
    try:
        reader.source(key)
    except UNREADABLE as error:
        return shard_verdict(None, error)
    by_box: dict[Box, list[Verdict]] = {}
    for shard in shards:
        if shard.item and all(shard.item.sizes) and shard.status != "padding":
            by_box.setdefault((shard.item.offsets, shard.item.sizes), []).append(shard)
    differing = () if isinstance(differing, CheckpointError) else differing
    parts = [_counted_once(copies, box in differing) for box, copies in by_box.items()]
    unread = [part for part in parts if part.tally is None]
    if unread:
        return min(unread, key=_severity)
    tally = reduce(Tally.plus, (part.tally for part in parts if part.tally), Tally())
    detail = next((part.detail for part in parts if part.detail), None)
    status = min(parts, key=_severity).status if parts else "ok"
    if status in ("ok", "zero"):
        return Verdict(status, tally, detail=detail)
    blamed = ("nan", "inf") if status == "nan" else (status,)
    first = min((part for part in parts if part.status in blamed), key=lambda p: p.first_bad or ())
    return Verdict(status, tally, first.item, first.first_bad, first.detail or detail)


def _counted_once(copies: list[Verdict], differ: bool) -> Verdict:
    """A replicated chunk counts by its worst intact copy, so that no NaN is hidden."""
    intact = [copy for copy in copies if copy.tally is not None]
    if len(copies) == 1 or not intact:
        return copies[0]
    worst = min(intact, key=_severity)
    if not differ or not worst.item:
        passed_over = (
            f"Another copy was used. {copy.detail}" for copy in copies if copy.tally is None
        )
        return worst._replace(detail=next(passed_over, None))
    ranks = [copy.item.rank for copy in intact if copy.item and copy.item.rank is not None]
    detail = (
        f"The copies of {region(worst.item.offsets, worst.item.sizes)} from "
        f"{rank_list(ranks) if ranks else 'several files'} differ. The numbers count the one "
        f"in {quoted(worst.item.file)}; statistics by shard show each."
    )
    return min(worst, worst._replace(status="copies-differ"), key=_severity)._replace(detail=detail)


def _severity(verdict: Verdict) -> int:
    return WORST_FIRST.index(verdict.status)
