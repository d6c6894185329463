"""Rehearse the load itself: torch's planner, and the steps that its reader takes for each item.

`target/describe.py` makes a `PlannerRehearsal`, which sets the planner up and so gives the flat
keys. `report.py` calls `rehearse` after the analysis, with the keys that it expects to load. Keys
that are alike in all that the planner looks at are rehearsed once.
"""

from __future__ import annotations

import io
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, ReadItem
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.tensor import DTensor

from dcp_inspect.findings import Aspect, Finding
from dcp_inspect.formats.index import TensorEntry
from dcp_inspect.holdings.torch_private import flattening_restored, local_tensor
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Explained, Load, explained
from dcp_inspect.preflight.rehearsal import stand_ins
from dcp_inspect.preflight.rehearsal.verdict import CannotRehearse, Verdict, is_raised_by_torch
from dcp_inspect.wording import describe_error, some

_PLAIN_CONTAINERS = "Make the target of plain dicts and lists, which torch can assign to."
_PLAIN_TENSORS = "Load into a plain tensor or DTensor of the saved dtype, and convert it later."


class PlannerRehearsal:
    """torch's own planner, with the options of the user's. A subclass's code is never run."""

    def __init__(self, state: dict[Any, Any], planner: DefaultLoadPlanner) -> None:
        self._planner = DefaultLoadPlanner(
            planner.flatten_state_dict, planner.flatten_sharded_tensors, allow_partial_load=True
        )
        self._is_set_up = False
        self.refusal: Finding | None = None
        try:
            stand_in = stand_ins.with_new_containers(state)
        except RecursionError:
            raise
        except Exception:  # a class of the user's may refuse any question
            return
        try:
            self._planner.set_up_planner(stand_in, md.Metadata({}))
            self._is_set_up = True
        except Exception as error:
            # A stand-in for a dict of the user's own class may lack one of its attributes.
            if is_raised_by_torch(error) or not isinstance(error, AttributeError):
                self.refusal = _refusal(error)

    def flat_paths(self) -> Mapping[str, KeyPath] | None:
        """The keys that torch flattens the target to, or None if it could not."""
        if not self._is_set_up:
            return None
        if self._planner.flatten_state_dict:
            return self._planner.mappings
        return {str(key): (str(key),) for key in self._planner.state_dict}

    def rehearse(self, load: Load, keys: Iterable[str], values: Mapping[str, Any]) -> Verdict:
        """`values` are the live ones. The planner keeps its state, so this can be called once."""
        verdict = Verdict()
        if not self._is_set_up:
            if not self.refusal:
                verdict.not_checked.append(Aspect("rehearsal", "torch's planner on this target"))
            return verdict
        unrehearsed = []
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            refusal = self._review_keys(load)
            if refusal:
                return Verdict([refusal])
            for alike in self._alike(load, keys, values):
                try:
                    self._load(load, alike[0])
                except CannotRehearse:
                    unrehearsed += alike
                except Exception as error:
                    verdict.faults.append(_raises(load, alike, error))
        if unrehearsed:
            text = f"whether torch can copy into {some(unrehearsed, 2)}, which it takes data to try"
            verdict.not_checked.append(Aspect("rehearsal", text))
        return verdict

    def _review_keys(self, load: Load) -> Explained | None:
        """Let torch choose its flattening, and see that it asks for no key that we overlooked."""
        planner = self._planner
        # It chooses by the saved keys that the new flattening lacks, and plans only what is saved.
        others = [key for key in load.source if key not in planner.state_dict]
        planner.metadata = md.Metadata(dict.fromkeys(others, md.BytesStorageMetadata()))
        try:
            with flattening_restored():
                planner.create_local_plan()
        except Exception as error:
            return Explained(_refusal(error), [])
        asked = map(str, planner.state_dict)
        overlooked = [key for key in asked if key not in load.wanted and key not in load.source]
        if not overlooked or load.target.partial:
            return None
        message = f"torch's planner asks for {some(overlooked)}, which the checkpoint lacks."
        return explained("key-missing", message, "Nest the target as it was saved.", overlooked)

    def _alike(self, load: Load, keys: Iterable[str], values: Mapping[str, Any]) -> list[list[str]]:
        groups: dict[object, list[str]] = defaultdict(list)
        for key in keys:
            if key not in self._planner.state_dict or key not in load.wanted:
                continue  # such as a ShardedTensor of which this rank has nothing
            wanted, saved = load.wanted[key], load.tensor(key)
            if saved is None:
                groups[self._container_types(key)].append(key)
                continue
            value = values[key]
            local = local_tensor(value) if isinstance(value, DTensor) else value
            # A tensor that lists its own chunks may do so in another way for each shape.
            chunks = wanted.chunks if wanted.kind == "chunked" else bool(wanted.boxes)
            form = (type(value), type(local), wanted.form, len(saved.shape), chunks, wanted.is_meta)
            groups[form, wanted.dtype, saved.dtype].append(key)
        return list(groups.values())

    def _container_types(self, key: str) -> tuple[type, ...]:
        """Those that torch goes through, to put a loaded object in its place."""
        container: Any = self._planner.original_state_dict
        types = []
        for part in self._planner.mappings.get(key, ())[:-1]:
            if isinstance(container, list):
                container = container[int(part)]
            elif isinstance(container, Mapping):
                container = container.get(part)
            types.append(type(container))
        return tuple(types)

    def _load(self, load: Load, key: str) -> None:
        saved = load.tensor(key)
        entry = _tensor_metadata(saved) if saved else md.BytesStorageMetadata()
        state, metadata = {key: self._planner.state_dict[key]}, md.Metadata({key: entry})
        items = create_default_local_load_plan(state, metadata).items
        if len(items) > 2:
            items = [items[0], items[-1]]  # those in between differ only in their offsets
        for item in items:
            if isinstance(entry, md.TensorStorageMetadata):
                self._load_tensor(item, entry.properties.dtype)
            else:
                self._load_object(item, load.wanted[key].value)

    def _load_object(self, item: ReadItem, present_value: Any) -> None:
        """The planner unpickles what it is given. So it gets the target's own plain value."""
        stream = io.BytesIO()
        torch.save(present_value, stream)
        stream.seek(0)
        self._planner.load_bytes(item, stream)

    def _load_tensor(self, item: ReadItem, dtype: torch.dtype) -> None:
        shard = self._planner.lookup_tensor(item.dest_index)
        destination = stand_ins.without_data(shard)
        values = torch.empty(item.lengths, dtype=dtype, device="meta")
        if stand_ins.is_wrapper(type(shard)):
            self._copy_into_wrapper(item, destination, values)
            return
        self._copy(item, destination, values)
        if shard.device.type == "cpu":
            # Meta tensors take any dtype, but not every pair of dtypes has a real kernel.
            sample = torch.empty(2, dtype=dtype, device="cpu")
            torch.empty(2, dtype=shard.dtype, device="cpu").copy_(sample)

    def _copy_into_wrapper(
        self, item: ReadItem, wrapper: torch.Tensor, values: torch.Tensor
    ) -> None:
        try:
            with stand_ins.OnlyLocalOperations():  # type: ignore[no-untyped-call]
                self._copy(item, wrapper, values)
        except NotImplementedError:
            raise  # the class says itself that it lacks an operation
        except Exception as error:
            if is_raised_by_torch(error):
                raise
            raise CannotRehearse from error

    def _copy(self, item: ReadItem, shard: torch.Tensor, values: torch.Tensor) -> None:
        """As torch's reader does it."""
        destination = self._planner.transform_tensor(item, shard).detach()
        if destination.size() != values.size():
            raise ValueError(f"mismatch sizes {destination.size()} vs {values.size()}")
        destination.copy_(values)


def _tensor_metadata(saved: TensorEntry) -> md.TensorStorageMetadata:
    dtype = getattr(torch, saved.dtype, None)
    if not isinstance(dtype, torch.dtype) or saved.dtype.startswith(("qint", "quint")):
        raise CannotRehearse
    chunks = []
    for offsets, sizes in saved.chunks:
        chunks.append(md.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
    return md.TensorStorageMetadata(md.TensorProperties(dtype), torch.Size(saved.shape), chunks)


def _refusal(error: Exception) -> Finding:
    message = f"In a rehearsal, torch's planner raises for this target: {describe_error(error)}"
    return CODES.finding("target-invalid", message, _PLAIN_CONTAINERS)


def _raises(load: Load, keys: Sequence[str], error: Exception) -> Explained:
    message = f"In a rehearsal, torch's load raises for {some(keys, 3)}: {describe_error(error)}"
    fix = _PLAIN_TENSORS if load.tensor(keys[0]) else _PLAIN_CONTAINERS
    return explained("target-invalid", message, fix, list(keys))
