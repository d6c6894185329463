"""Open a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dcp_inspect.checkpoint import Checkpoint
from dcp_inspect.format.locate import PathLike, open_index
from dcp_inspect.format.store import LocalStore
from dcp_inspect.geometry.mesh import MeshSpec

SAMPLE_FOLDER = Path(__file__).parents[1] / "sample_checkpoint"


def open(
    path: PathLike, mesh: MeshSpec | None = None, storage_options: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Read a checkpoint's metadata. Nothing in it is executed, and nothing is written.

    `path` is its folder, a file in it, a folder with just one checkpoint below, or an fsspec URL.
    `mesh` is the mesh that saved it, if you know it: `{"dp": 2, "tp": 4}`, or explicit ranks such
    as `[[3, 1], [0, 2]]`. `storage_options` go to fsspec.
    """
    return Checkpoint(*open_index(path, storage_options), mesh)


def sample(*, mesh: MeshSpec | None = None) -> Checkpoint:
    """A small transformer with AdamW state, saved by 8 ranks: FSDP2 (4) × tensor parallel (2)."""
    _, index = open_index(SAMPLE_FOLDER)
    return Checkpoint(LocalStore(str(SAMPLE_FOLDER), "sample"), index, mesh)


def as_checkpoint(
    source: Checkpoint | PathLike, storage_options: Mapping[str, Any] | None = None
) -> Checkpoint:
    return source if isinstance(source, Checkpoint) else open(source, None, storage_options)
