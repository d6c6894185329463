"""Decide from the metadata what an export will hold, and what is already known to be lost."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dcp_inspect.errors import CheckpointError, DamageError, UnsupportedError, UsageError
from dcp_inspect.export.casting import exported_dtype
from dcp_inspect.export.copying import UNREADABLE
from dcp_inspect.export.job import Losses, Object, Tensor
from dcp_inspect.export.nesting import new_paths
from dcp_inspect.export.options import Options
from dcp_inspect.format import dtypes, names
from dcp_inspect.format.index import Index, Item, KeyPath
from dcp_inspect.format.item_bytes import ItemBytes
from dcp_inspect.format.keys import renamed, select
from dcp_inspect.format.reader import Reader
from dcp_inspect.format.tensors import plan_read, preferred
from dcp_inspect.wording import quoted, rank_list


@dataclass
class Contents:
    losses: Losses
    tensors: list[Tensor] = field(default_factory=list)
    objects: list[Object] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # in saved order
    paths: dict[str, KeyPath] = field(default_factory=dict)
    not_carried: list[str] = field(default_factory=list)  # objects that the format cannot hold
    blind_spots: dict[str, DamageError] = field(default_factory=dict)  # files of unknown keys


def choose(reader: Reader, options: Options) -> Contents:
    index = reader.index
    contents = Contents(Losses(options.salvage), blind_spots=_blind_spots(reader, options))
    every_key = [*index.keys, *index.lost_keys]
    chosen = _selected(every_key, options)
    if options.format == "safetensors":
        contents.not_carried = [key for key in chosen if key in index.objects]
        chosen = [key for key in chosen if key not in index.objects]
        if not chosen:
            raise UsageError(
                'No tensor is selected, and safetensors holds nothing else. Use format="torch" or '
                '"dcp" for objects.'
            )
    contents.names = renamed(chosen, options.rename, set(every_key))
    if options.format != "safetensors":
        contents.paths = new_paths(contents.names, index.paths)
    if options.rank is not None and index.keys:
        reader._require_holder(index.keys[0], options.rank)
    for key, name in contents.names.items():
        try:
            _add(contents, reader, key, name, options)
        except UNREADABLE as error:
            contents.losses.add(key, error)
    return contents


def _selected(keys: Sequence[str], options: Options) -> list[str]:
    excluded = set(select(keys, options.exclude)) if options.exclude else set()
    chosen = [key for key in select(keys, options.keys) if key not in excluded]
    if not chosen:
        cause = "`exclude` leaves out every selected key" if excluded else "the checkpoint is empty"
        raise UsageError(f"There is nothing to export: {cause}.")
    return chosen


def _add(contents: Contents, reader: Reader, key: str, name: str, options: Options) -> None:
    reader.index.require(key)
    index = reader._index_for(key, options.rank)
    if key in index.objects:
        copies = preferred(index.items(key), options.rank)
        _require_present(reader, copies)
        contents.objects.append(Object(key, name, copies))
        return
    assembly = plan_read(index, key, rank=options.rank)
    if assembly.dtype not in dtypes.NAMES or assembly.dtype.startswith(("qint", "quint")):
        raise UnsupportedError(
            f"{quoted(key)} has the dtype {quoted(assembly.dtype)}, which is quantized or unknown "
            "to this release, and cannot be exported."
        )
    for piece in assembly.pieces:
        _require_present(reader, piece.copies)
    dtype = exported_dtype(assembly.dtype, options.dtype)
    contents.tensors.append(Tensor(key, name, assembly.shape, dtype, index))


def _require_present(reader: Reader, copies: Sequence[Item]) -> None:
    """Find a missing or short file now, and not after hours. The listing may be out of date."""
    errors: list[CheckpointError] = []
    for copy in copies:
        listed = reader.index.listing.get(copy.file or "")
        if listed and copy.file_offset + copy.file_length <= listed.size:
            return
        try:
            ItemBytes(reader.store, copy).read(copy.file_length - 1, 1)
            return
        except DamageError as error:
            errors.append(error)
    raise errors[0]


def _blind_spots(reader: Reader, options: Options) -> dict[str, DamageError]:
    """Lost metadata hides whole keys, so what is left would look complete."""
    index = reader.index
    exact = [options.keys] if isinstance(options.keys, str) else options.keys
    if isinstance(exact, list | tuple | set) and all(key in index.tensors for key in exact):
        return {}  # a hole in one of these is found anyway
    named_by_index = index.dialect == "safetensors" and index.metadata_files
    spots = {} if named_by_index else dict(index.unreadable_files)
    for rank in _ranks_without_metadata(index):
        name = f"__{rank}.metadata"
        spots[name] = DamageError(
            f"{reader.store.quoted(name)} is missing, so nothing is known of what "
            f"{rank_list([rank])} saved. Copy it from the node that wrote it.",
            "metadata-missing",
        )
    for name, error in spots.items() if not options.salvage else ():
        Losses(salvage=False).add(name, DamageError(str(error), error.code))
    return spots


def _ranks_without_metadata(index: Index) -> Iterable[int]:
    if index.dialect != "rank-local":
        return ()
    present = {names.writing_rank(name) for name in index.metadata_files}
    # Data files beside a `.metadata` may belong to that save.
    others = () if names.METADATA in index.listing else filter(names.is_data, index.listing)
    writers = {rank for name in others if (rank := names.writing_rank(name)) is not None}
    return sorted((writers | set(range(index.world_size or 0))) - present)
