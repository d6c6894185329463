"""One rank's share of one step: plan it, and read it with every checksum verified.

This is what `dcp.load` does with our storage reader, less its collectives and its calls of
Statefuls, which must not see a step that another rank goes on to reject.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, Metadata, ReadItem
from torch.distributed.checkpoint.planner import LoadItemType

from dcp_inspect.formats.pickle.unpickle import collector_paused
from dcp_inspect.holdings.statefuls import is_stateful, wrapped_by
from dcp_inspect.training.resuming.fit import Fit, fit_of
from dcp_inspect.training.resuming.parts import saved_keys
from dcp_inspect.training.resuming.ranks import Ranks
from dcp_inspect.training.resuming.target import Path, Target
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.storage_reader import VerifyingReader
from dcp_inspect.wording import describe_error


class _ObjectKeeper(DefaultLoadPlanner):
    """Keeps the loaded objects out of the state."""

    def __init__(self) -> None:
        super().__init__(allow_partial_load=True)
        self.objects: list[tuple[Path, Any]] = []

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        # Unless the user trusts the checkpoint, the storage reader has pickled this itself.
        loaded = torch.load(value, weights_only=False)
        self.objects.append((self.mappings[read_item.dest_index.fqn], loaded))


class Share:
    """Call `plan`, and then `read` for each of the step's checkpoints."""

    def __init__(self, target: Target, ranks: Ranks, trust: bool) -> None:
        self._target, self._ranks, self._trust = target, ranks, trust
        self.planner = _ObjectKeeper()
        self.readers: Mapping[str, Reader] = {}
        self.values: dict[str, Any] = {}
        self._storage: dict[str, VerifyingReader] = {}
        self._items: dict[str, list[ReadItem]] = {}

    @collector_paused()
    def plan(self, readers: Mapping[str, Reader]) -> Fit:
        """`readers` has the step's checkpoints, by their names."""
        self.readers = readers
        saved = saved_keys(readers, self._target.values)
        self.values = self._target.values_for(saved)
        entries = {part: self._open(part).state_dict_metadata for part in readers}
        merged = Metadata({name: entries[part][key] for name, (part, key) in saved.items()})
        try:
            self.planner.set_up_planner(self.values, merged)
            plan = self.planner.create_local_plan()
        except Exception as error:
            return Fit(f"torch cannot plan the load ({describe_error(error)}).", set(), set())
        for item in plan.items:
            part, key = saved[item.storage_index.fqn]
            if key != item.storage_index.fqn:
                item = replace(item, storage_index=replace(item.storage_index, fqn=key))
            self._items.setdefault(part, []).append(item)
        return fit_of(self.planner.state_dict, saved, self._target)

    def _open(self, part: str) -> Metadata:
        reader = self.readers[part]
        # Ranks' own copies, such as their random states, mean nothing to another number of ranks.
        own_copies = reader.index.world_size == self._ranks.count
        storage = self._storage[part] = VerifyingReader(reader, True, self._trust, own_copies)
        metadata = storage.read_metadata()
        storage.set_up_storage_reader(metadata, False, rank=self._ranks.rank)
        return metadata

    @collector_paused()
    def keep_old_values(self) -> None:
        shards = []
        for part in self.readers:
            for item in self.tensor_items(part):
                shards.append((item.dest_index.fqn, self.planner.lookup_tensor(item.dest_index)))
        self._target.before_overwriting(shards)

    def read(self, part: str) -> None:
        """Raises a `DamageError` for the first fault in this rank's items."""
        plan = LoadPlan(self._items.get(part, []))
        self._storage[part].read_data(plan, self.planner).wait()

    def tensor_items(self, part: str) -> Iterator[ReadItem]:
        return (item for item in self._items.get(part, []) if item.type != LoadItemType.BYTE_IO)

    def explanation(self) -> str:
        """What preflight says about the load. It speaks of one checkpoint, not of several parts."""
        from dcp_inspect.preflight.report import preflight

        used = list(self._items or self.readers)
        if len(used) > 1:
            return ""
        made_from = []
        for stateful in filter(is_stateful, self._target.state.values()):
            made_from += wrapped_by(stateful)
        reader, storage = self.readers[used[0]], self._storage[used[0]]
        report = preflight(reader, self._target.values, None, None, storage, made_from)
        return "" if report.ok else f"\n\n{report}"
