"""The bytes that each rank and node of a simulated job holds and writes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from dcp_inspect.catalog.inventory import Inventory, imbalance
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.names import METADATA
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.holdings.job import JobHoldings
from dcp_inspect.wording import byte_size, counted


@dataclass(frozen=True, eq=False)
class RankTotals:
    job: JobHoldings
    index: Index
    nodes: Ints  # of each rank
    columns: dict[str, Ints]  # by rank

    @staticmethod
    def of(job: JobHoldings, index: Index, ranks_per_node: int) -> RankTotals:
        held = np.zeros(job.world_size, np.int64)
        for spread, key_count in Counter(job.keys.values()).items():
            for share in spread.shares:
                nbytes = share.chunks.numel * item_size(share.example.dtype or "")
                np.add.at(held, share.holders, nbytes * key_count)
        written = Inventory(index).rank_columns()
        columns = {
            "bytes_held": held,
            "bytes_written": written["nbytes"],
            "file_bytes": written["file_length"],
            "items": written["items"],
        }
        return RankTotals(job, index, np.arange(job.world_size) // ranks_per_node, columns)

    def by_node(self, column: str) -> Ints:
        sums = np.zeros(self.nodes[-1] + 1, np.int64)
        np.add.at(sums, self.nodes, self.columns[column])
        return sums

    @property
    def files(self) -> int:
        return len(self.index.listing)

    @property
    def metadata_size(self) -> int:
        return self.index.listing[METADATA].size

    @property
    def imbalance(self) -> float:
        return imbalance(self.columns["file_bytes"])

    def facts(self) -> tuple[tuple[str, str], ...]:
        held, stored = self.columns["bytes_held"], self.columns["file_bytes"]
        by_node = self.by_node("file_bytes")
        run, ranks = len(self.job.ranks_run), self.job.world_size
        by_rank_text = (
            f"{self.imbalance:,.2f}× the mean (rank {stored.argmax()} writes "
            f"{byte_size(stored.max())})"
        )
        by_node_text = (
            f"; by node {imbalance(by_node):,.2f}× (node {by_node.argmax()} writes "
            f"{byte_size(by_node.max())})"
        )
        return (
            ("mesh", f"{self.job.mesh}, on {counted(len(by_node), 'node')}"),
            (
                "holds",
                f"{byte_size(held.sum())}, of which a rank has up to {byte_size(held.max())}",
            ),
            ("writes", f"{byte_size(stored.sum() + self.metadata_size)} in {self.files:,} files"),
            ("imbalance", by_rank_text + (by_node_text if len(by_node) > 1 else "")),
            (
                "metadata",
                f"about {byte_size(self.metadata_size)}, for "
                f"{counted(len(self.index.file), 'item')}; every rank reads it in a load",
            ),
            ("ranks run", "all" if run == ranks else f"{run:,}; the other {ranks - run:,} derived"),
        )
