"""Read every shard of some tensors once, and give each shard and each tensor a verdict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import NamedTuple

from dcp_inspect.compare.stats import numbers
from dcp_inspect.compare.stats.numbers import Position
from dcp_inspect.compare.stats.tally import Tally, tally_piece
from dcp_inspect.errors import DamageError, MissingKeyError, UnsupportedError, UsageError
from dcp_inspect.formats.index import Index, Item
from dcp_inspect.keys.selecting import Keys, select
from dcp_inspect.progress import progress
from dcp_inspect.storage.store import BLOCK_BYTES, Store
from dcp_inspect.tasks import batched_by_weight, run_tasks
from dcp_inspect.values.chunk import Headers, open_chunk
from dcp_inspect.values.prefetch import Prefetch
from dcp_inspect.values.tensors import plan_read
from dcp_inspect.wording import quoted, rank_list, region, some

STATUSES = (
    "damaged",
    "nan",
    "inf",
    "unsupported",
    "copies-differ",
    "zero-shard",
    "denormal",
    "zero",
    "ok",
)
"""Worst first."""
FAULTS = STATUSES[:3]


class Trouble(NamedTuple):
    """Why something has no numbers. Unlike an exception, it keeps no buffer alive."""

    status: str
    message: str

    @staticmethod
    def of(error: DamageError | UnsupportedError | UsageError) -> Trouble:
        return Trouble("damaged" if isinstance(error, DamageError) else "unsupported", str(error))


@dataclass(frozen=True, slots=True)
class Verdict:
    """Of a shard, which is `item`; or of a tensor, where `item` is the shard to blame."""

    status: str
    tally: Tally | None
    item: Item | None = None
    first_bad: Position | None = None
    detail: str | None = None


class Surveyed(NamedTuple):
    key: str
    whole: Verdict
    shards: list[Verdict]  # in the order of the index


def tensor_keys(index: Index, keys: Keys) -> list[str]:
    chosen = select([*index.keys, *index.lost_keys], keys)
    tensors = [key for key in chosen if key not in index.objects]
    if keys is not None and not tensors:
        raise MissingKeyError(
            f"`keys` selects only objects ({some(chosen)}), and statistics are of tensors. "
            "Use read(key) for an object."
        )
    return tensors


def survey(
    store: Store, index: Index, keys: Sequence[str], executor: Executor | None
) -> Iterator[Surveyed]:
    stored = [index.tensors[key] for key in keys if key in index.tensors]
    items = (item for tensor in stored for item in index.items(tensor.key))
    tasks = ((store, batch) for batch in batched_by_weight(items, _length, BLOCK_BYTES))
    total = sum(int(index.file_length[tensor.rows].sum()) for tensor in stored)
    with progress("Statistics", total) as advance:
        answers = run_tasks(
            _read, tasks, lambda task: sum(map(_length, task[1])), executor, advance
        )
        verdicts = (verdict for answer in answers for verdict in answer)
        for key in keys:
            count = len(index.tensors[key].chunks) if key in index.tensors else 0
            shards = _with_zero_shards([next(verdicts) for _ in range(count)])
            yield Surveyed(key, _tensor_verdict(index, key, shards), shards)


def _length(item: Item) -> int:
    return item.file_length


def _read(task: tuple[Store, list[Item]]) -> list[Verdict]:
    store, items = task
    fetched = Prefetch(store, items)
    headers: Headers = {}
    with numbers.arithmetic():
        return [_read_shard(fetched, headers, item) for item in items]


def _read_shard(fetched: Prefetch, headers: Headers, item: Item) -> Verdict:
    tally, dtype = Tally(), str(item.dtype)
    if not prod(item.sizes):
        return Verdict("ok", tally, item)
    try:
        stored = fetched.bytes_of(item)
        if dtype not in numbers.NUMERIC:
            raise stored.unsupported(f"{quoted(dtype)} does not hold one plain number per element")
        for box, raw in numbers.pieces(open_chunk(stored, headers)):
            tally = tally.plus(tally_piece(raw, dtype, box))
    except (DamageError, UnsupportedError) as error:
        status, message = Trouble.of(error)
        return Verdict(status, None, item, detail=message)
    if tally.nan or tally.inf:
        return Verdict("nan" if tally.nan else "inf", tally, item, tally.first_not_finite)
    if tally.mostly_denormal:
        return Verdict("denormal", tally, item, tally.first_denormal)
    return Verdict("zero" if tally.all_zero else "ok", tally, item)


def _with_zero_shards(shards: list[Verdict]) -> list[Verdict]:
    """Zeros are ordinary in a whole tensor, such as a new bias, but not in only some shards."""
    if not any(shard.tally and shard.tally.zeros < shard.tally.numel for shard in shards):
        return shards
    return [
        Verdict("zero-shard", shard.tally, shard.item, shard.item.offsets)
        if shard.status == "zero" and shard.item
        else shard
        for shard in shards
    ]


def _tensor_verdict(index: Index, key: str, shards: list[Verdict]) -> Verdict:
    try:
        plan = plan_read(index, key)
    except (DamageError, UsageError) as error:
        status, message = Trouble.of(error)
        return Verdict(status, None, detail=message)
    by_item = {shard.item: shard for shard in shards}
    parts = [_one_copy([by_item[copy] for copy in piece.copies]) for piece in plan.pieces]
    if unread := [part for part in parts if part.tally is None]:
        return min(unread, key=_severity)
    tally = reduce(Tally.plus, (part.tally for part in parts if part.tally), Tally())
    detail = next((part.detail for part in parts if part.detail), None)
    status = min(parts, key=_severity).status if parts else "ok"
    if status in ("ok", "zero"):
        return Verdict(status, tally, detail=detail)
    blamed = ("nan", "inf") if status == "nan" else (status,)
    first = min((part for part in parts if part.status in blamed), key=lambda p: p.first_bad or ())
    return Verdict(status, tally, first.item, first.first_bad, detail)


def _one_copy(copies: list[Verdict]) -> Verdict:
    """A replicated chunk counts once: by its worst intact copy, so that no NaN is hidden."""
    intact = [copy for copy in copies if copy.tally is not None]
    if len(copies) == 1 or not intact:
        return copies[0]
    worst = min(intact, key=_severity)
    status = worst.status
    detail = next((f"Another copy was used. {c.detail}" for c in copies if c.tally is None), None)
    if worst.item and any(copy.tally != worst.tally for copy in intact):
        status = min(status, "copies-differ", key=STATUSES.index)
        ranks = [copy.item.rank for copy in intact if copy.item and copy.item.rank is not None]
        detail = (
            f"The copies of {region(worst.item.offsets, worst.item.sizes)} from "
            f"{rank_list(ranks) if ranks else 'several files'} differ. The numbers count the one "
            f"in {quoted(worst.item.file)}; statistics by shard show each."
        )
    return Verdict(status, worst.tally, worst.item, worst.first_bad, detail)


def _severity(verdict: Verdict) -> int:
    return STATUSES.index(verdict.status)
