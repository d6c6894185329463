"""Runs simulated ranks from the caller's side, a few fresh processes at a time."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from dcp_inspect.errors import UnsupportedError
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.live.launcher import stacks
from dcp_inspect.live.launcher.launch import run_fake_ranks, write_call
from dcp_inspect.live.records import Build
from dcp_inspect.live.simulation import rank
from dcp_inspect.live.simulation.records import Path, RankRecord, Refusal
from dcp_inspect.progress import progress

_T = TypeVar("_T")
_MAX_AT_ONCE = 4  # each takes a few hundred megabytes


class RankRunner:
    """`build` is pickled once, so later changes to a notebook's variables do not change the job."""

    def __init__(
        self, build: Build, mesh: Mesh, ranks_per_node: int, timeout: float | None
    ) -> None:
        pickled = io.BytesIO()
        write_call(pickled, build, ())
        self._setup = (pickled.getvalue(), mesh, ranks_per_node)
        self._world_size, self._timeout = mesh.size, timeout
        self._paths: dict[Path, Path] = {}

    def results(
        self, ranks: Sequence[int], look: Callable[[rank.SimulatedRank], _T]
    ) -> Iterator[_T]:
        """`look` at each of these ranks, after it has built its state dict."""
        at_once = min(os.cpu_count() or 1, _MAX_AT_ONCE)
        arguments = (look, *self._setup)
        with progress("Simulating", len(ranks), "rank") as advance:
            for start in range(0, len(ranks), at_once):
                batch = ranks[start : start + at_once]
                results: list[Any] = run_fake_ranks(
                    rank.run, self._world_size, batch, arguments, self._timeout
                )
                for result in results:
                    if isinstance(result, Refusal):
                        raise UnsupportedError(stacks.name_cells(result.message))
                    yield result
                advance(len(batch))

    def records(self, ranks: Sequence[int]) -> Iterator[RankRecord]:
        for record in self.results(ranks, rank.record):
            # A thousand ranks have the same few thousand paths, which are then kept once.
            record.paths = [self._paths.setdefault(path, path) for path in record.paths]
            yield record
