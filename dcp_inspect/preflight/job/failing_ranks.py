"""On which ranks of a job a fault strikes. A judged rank only says that it does somewhere."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from dcp_inspect.findings import Finding
from dcp_inspect.formats.index import UNKNOWN, Index, TensorEntry
from dcp_inspect.geometry.boxes import Boxes, Ints, coverage, intersect
from dcp_inspect.holdings.job import JobHoldings, Spread
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.key_rows import KeyRow
from dcp_inspect.wording import rank_list, shape_text, some

_OF_A_FILE = ("file-missing", "file-truncated", "lfs-pointer", "item-mismatch", "no-storage-entry")


def union(parts: Iterable[Ints]) -> Ints:
    return np.unique(np.concatenate([np.empty(0, np.int64), *parts]))


class FailingRanks:
    def __init__(self, job: JobHoldings, index: Index, rows: Mapping[str, KeyRow]) -> None:
        self._job, self._index = job, index
        self._failed = [row for row in rows.values() if row.key in job.keys and not row.loads]
        self._rows = rows
        self._touching: dict[tuple[object, ...], Ints] = {}

    def of(self, finding: Finding, reported_for: Ints) -> Ints:
        """`reported_for` are the ranks that those who made the finding stand for."""
        spread = self._job.keys.get(finding.key or "")
        if finding.code in _OF_A_FILE:
            ranks = self._needing_file(finding)
        elif spread is None:
            return reported_for
        elif finding.code == "region-unfilled":
            ranks = self._over_holes(self._rows[finding.key or ""], spread)
        elif np.isin(reported_for, spread.ranks).all():
            return reported_for
        else:
            ranks = self._with_failed_keys_like(spread)
        ranks = np.intersect1d(ranks, reported_for)
        return ranks if len(ranks) else reported_for

    def _with_failed_keys_like(self, spread: Spread) -> Ints:
        """One finding stands for all the numbered keys that fail, though each rank has its own."""
        spreads = {self._job.keys[row.key] for row in self._failed} | {spread}
        return union(one.ranks for one in spreads if len(one.ranks) <= len(spread.ranks))

    def _needing_file(self, finding: Finding) -> Ints:
        index = self._index
        file = index.file_names.index(finding.file) if finding.file in index.file_names else UNKNOWN
        is_bad = index.file == file
        if finding.code == "file-truncated":
            is_bad &= index.lost_rows()
        found = []
        for row in self._failed:
            spread, tensor = self._job.keys[row.key], self._saved_tensor(row)
            if tensor is not None and is_bad[tensor.rows].any():
                found.append(self._touch(spread, tensor, tensor.chunks[is_bad[tensor.rows]]))
            elif is_bad[list(index.objects.get(row.saved_key or "", ()))].any():
                found.append(spread.ranks)
        return union({id(ranks): ranks for ranks in found}.values())

    def _over_holes(self, row: KeyRow, spread: Spread) -> Ints:
        tensor = self._saved_tensor(row)
        if tensor is None:
            return spread.ranks
        holes, _ = coverage(tensor.chunks, (0,) * len(tensor.shape), tensor.shape)
        return self._touch(spread, tensor, holes)

    def _saved_tensor(self, row: KeyRow) -> TensorEntry | None:
        return self._index.tensors.get(row.saved_key or "")

    def _touch(self, spread: Spread, tensor: TensorEntry, boxes: Boxes) -> Ints:
        """The ranks that hold an element of these boxes."""
        signature = (spread, tensor.shape, len(boxes), *boxes.signature)
        if signature not in self._touching:
            found = []
            for variant in spread.variants:
                ranks, chunks = variant.held
                if variant.example.shape == tensor.shape:
                    found.append(ranks[intersect(chunks, boxes)[0]])
            self._touching[signature] = union(found)
        return self._touching[signature]


def misplaced_shards(job: JobHoldings, keys: Iterable[str]) -> Iterator[tuple[Finding, list[str]]]:
    """One finding for the loaded keys of each layout under which some ranks' shards are not the
    boxes that torch takes them for, with those keys."""
    keys_of: dict[Spread, list[str]] = {}
    for key in keys:
        spread = job.keys[key]
        if len(spread.misplaced_ranks):
            keys_of.setdefault(spread, []).append(key)
    for spread, alike in keys_of.items():
        example, ranks = spread.example, spread.misplaced_ranks
        cause = "their shard is not the box that its placements give them"
        fix = (
            "Give from_local the true shape and stride, and use a StridedShard only as FSDP2 does."
        )
        if example.fsdp_cure:
            cause = (
                "tensor parallelism cuts it into parts of unequal length, and FSDP2 then gives "
                "these ranks other elements than its placements say"
            )
            fix = example.fsdp_cure
        message = (
            f"On {rank_list(ranks)}, torch raises for {some(alike, 3)} or silently loads the "
            f"wrong elements. It is {shape_text(example.shape or ())} as {example.form}: {cause}."
        )
        yield CODES.finding("target-invalid", message, fix, alike[0], rank=ranks.item(0)), alike
