"""Decide from the metadata what an export will hold, and what is already known to be lost."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from dcp_inspect.errors import DamageError, UnsupportedError, UsageError
from dcp_inspect.export.casting import exported_dtype
from dcp_inspect.export.copying import UNREADABLE
from dcp_inspect.export.job import Losses, Object, Tensor
from dcp_inspect.export.nesting import new_paths
from dcp_inspect.export.options import Options
from dcp_inspect.findings import Finding
from dcp_inspect.formats import dtypes
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.selecting import KeyPath, renamed, select
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.replicas import preferred
from dcp_inspect.values.tensors import plan_read
from dcp_inspect.wording import quoted


@dataclass(frozen=True)
class Survey:
    """What a check of the source found, before any value is copied."""

    lost: Mapping[str, DamageError]  # by key
    blind_spots: Mapping[str, DamageError]  # by file: lost metadata, whose keys are unknown
    findings: tuple[Finding, ...]
    checked: tuple[str, ...]
    not_checked: tuple[str, ...]


Surveyor = Callable[[Sequence[str]], Survey]
"""Takes the keys that are to be exported."""


@dataclass
class Contents:
    losses: Losses
    survey: Survey
    names: dict[str, str]  # in saved order
    paths: dict[str, KeyPath]  # by new name
    not_carried: list[str]  # objects that the format cannot hold
    tensors: list[Tensor] = field(default_factory=list)
    objects: list[Object] = field(default_factory=list)


def choose(reader: Reader, options: Options, surveyor: Surveyor) -> Contents:
    index = reader.index
    every_key = [*index.keys, *index.lost_keys]
    chosen, not_carried = _storable(index, _selected(every_key, options), options.format)
    names = renamed(chosen, options.rename, set(every_key))
    paths = {} if options.format == "safetensors" else new_paths(names, index.paths)
    if options.rank is not None and index.keys:
        reader.require_holder(index.keys[0], options.rank)
    contents = Contents(Losses(options.salvage), surveyor(chosen), names, paths, not_carried)
    for error in contents.survey.blind_spots.values():
        contents.losses.require_salvage(error)
    for key, name in names.items():
        try:
            _add(contents, reader, key, name, options)
        except UNREADABLE as error:
            contents.losses.add(key, error)
    return contents


def _storable(index: Index, keys: list[str], format: str) -> tuple[list[str], list[str]]:
    """The keys that the format can hold, and the others."""
    if format != "safetensors":
        return keys, []
    if all(key in index.objects for key in keys):
        raise UsageError(
            'No tensor is selected, and safetensors holds nothing else. Use format="torch" or '
            '"dcp" for objects.'
        )
    return [k for k in keys if k not in index.objects], [k for k in keys if k in index.objects]


def _selected(keys: Sequence[str], options: Options) -> list[str]:
    excluded = set(select(keys, options.exclude)) if options.exclude else set()
    chosen = [key for key in select(keys, options.keys) if key not in excluded]
    if not chosen:
        cause = "`exclude` leaves out every selected key" if excluded else "the checkpoint is empty"
        raise UsageError(f"There is nothing to export: {cause}.")
    return chosen


def _add(contents: Contents, reader: Reader, key: str, name: str, options: Options) -> None:
    if key in contents.survey.lost:
        raise contents.survey.lost[key]
    reader.index.require(key)
    index = reader.index_for(key, options.rank)
    if key in index.objects:
        copies = preferred(index.items(key), options.rank)
        contents.objects.append(Object(key, name, copies))
        return
    assembly = plan_read(index, key, rank=options.rank)
    if assembly.dtype not in dtypes.NAMES or assembly.dtype.startswith(("qint", "quint")):
        raise UnsupportedError(
            f"{quoted(key)} has the dtype {quoted(assembly.dtype)}, which is quantized or unknown "
            "to this release, and cannot be exported."
        )
    dtype = exported_dtype(assembly.dtype, options.dtype)
    contents.tensors.append(Tensor(key, name, assembly.shape, dtype, index))
