"""The weights that two checkpoints of a run have in common, which training should have changed."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor

from dcp_inspect.compare.diff.cells import Cell, cells
from dcp_inspect.compare.diff.values import Job, Stores, unchanged_keys
from dcp_inspect.errors import DamageError, UsageError
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.tasks import batched_by_weight, run_tasks
from dcp_inspect.values.tensors import plan_read

_CELLS_PER_JOB = 64


def weight_keys(index: Index) -> list[str]:
    """The model's floating-point tensors, going by their names."""
    roles = tensor_roles(index)
    return [
        key
        for key, tensor in index.tensors.items()
        if roles[key] == "model"
        and tensor.numel
        and ("float" in tensor.dtype or "complex" in tensor.dtype)
    ]


def unchanged_weights(
    stores: Stores, a: Index, b: Index, keys: list[str], executor: Executor | None
) -> list[str]:
    """Where the layouts agree, this reads the recorded CRCs and no values."""
    batches = batched_by_weight(_cells_by_tensor(a, b, keys), len, _CELLS_PER_JOB)
    jobs = (Job(stores, [cell for tensor in batch for cell in tensor]) for batch in batches)
    return [
        key for found in run_tasks(unchanged_keys, jobs, lambda _: 1, executor) for key in found
    ]


def _cells_by_tensor(a: Index, b: Index, keys: list[str]) -> Iterator[list[Cell]]:
    for key in keys:
        old, new = a.tensors.get(key), b.tensors[key]
        if old and (old.shape, old.dtype) == (new.shape, new.dtype):
            try:
                yield cells(plan_read(a, key), plan_read(b, key))
            except (DamageError, UsageError):
                continue
