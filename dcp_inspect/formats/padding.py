"""The chunks of Megatron's `dp_reshardable` buckets that hold no parameter.

A bucket is flat, and each parameter starts at a multiple of 64. The gaps are saved as chunks of
their own, from uninitialised memory. Parameters and gaps are also cut where one data-parallel
rank's part ends, so a chunk's writer tells that kind of cut from a parameter's end.
"""

from __future__ import annotations

import re
from collections.abc import Set

from dcp_inspect.formats.index import Index, TensorEntry

_BUCKET = re.compile(r"\.dp_group_idx_[0-9]+\.gbuf_idx_[0-9]+\..*\.bucket_idx_[0-9]+\.[^.]+$")
_ALIGNMENT = 64


class Padding:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._parameter_sizes: Set[int] | None = None

    def chunks(self, tensor: TensorEntry) -> set[int]:
        """Their positions among the tensor's chunks. One that could be a parameter is left out."""
        if len(tensor.shape) != 1 or not _BUCKET.search(tensor.key):
            return set()
        starts, ends = tensor.chunks.offsets[:, 0].tolist(), tensor.chunks.ends[:, 0].tolist()
        ranks = self._index.rank[tensor.rows].tolist()
        gaps: set[int] = set()
        origins: list[int] = []  # where the parameter that is under way may have begun
        for at, (start, end) in enumerate(zip(starts[:-1], ends, strict=False)):  # no gap is last
            aligned = -(-start // _ALIGNMENT) * _ALIGNMENT
            new_rank = at > 0 and ranks[at] != ranks[at - 1]
            origins = origins if new_rank else []
            if start == aligned:
                origins.append(start)
                continue
            fills_up = end == aligned or (end < aligned and ranks[at + 1] != ranks[at])
            if fills_up and (not new_rank or at - 1 in gaps or self._ended(origins, start, end)):
                gaps.add(at)
                origins = []
        return gaps

    def _ended(self, origins: list[int], start: int, end: int) -> bool:
        """Whether a parameter ended just where a rank's part did, going by the model's shards."""
        if self._parameter_sizes is None:
            tensors = (t for key, t in self._index.tensors.items() if not _BUCKET.search(key))
            self._parameter_sizes = {n for t in tensors for n in t.chunks.numel.tolist()}
        sizes = self._parameter_sizes
        # A chunk that is cut at both ends may be the middle of a parameter of any size.
        goes_on = end % _ALIGNMENT or any(end - origin in sizes for origin in origins)
        return not goes_on and any(start - origin in sizes for origin in origins)
