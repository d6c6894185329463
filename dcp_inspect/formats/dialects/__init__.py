"""The kinds of checkpoint. Each is a module here that fills the same index, and has:

- `owns(name)`: whether a file of this name is part of such a checkpoint.
- `read(store, files, chosen)`: its index. `chosen` is the file that the user pointed at, if any.
- `IS_FIRM`: whether such files make their folder a checkpoint. Other dialects are *loose*: their
  files are as often side files, so they count only where no firm checkpoint is found.

The index that `read` returns has a `Dialect`, which does the work that differs from then on.
"""

from collections.abc import Collection, Iterable, Mapping
from types import ModuleType

from dcp_inspect.formats import signatures
from dcp_inspect.formats.dialects import (
    dcp_metadata,
    deepspeed,
    megatron_legacy,
    rank_files,
    safetensors_files,
    torch_files,
)
from dcp_inspect.formats.index import Index
from dcp_inspect.storage.store import FileInfo, Store

# Where a folder has files of several, the first is meant.
_MODULES = (dcp_metadata, safetensors_files, rank_files, deepspeed, megatron_legacy, torch_files)


def _owner(names: Collection[str]) -> ModuleType | None:
    return next((module for module in _MODULES if any(map(module.owns, names))), None)


def is_checkpoint(names: Iterable[str]) -> bool:
    """Whether a folder with these files holds a firm checkpoint, or the remains of one."""
    return any(module.owns(name) for name in names for module in _MODULES if module.IS_FIRM)


def loose_entries(files: Mapping[str, FileInfo]) -> list[str]:
    """A file that opens each loose checkpoint in a folder."""
    return sorted(filter(megatron_legacy.owns, files))[-1:] or torch_files.entries(files)


def refuse_parts(store: Store, files: Mapping[str, FileInfo]) -> None:
    """Raises if the folder is one of several that make a checkpoint which cannot be read."""
    if any(map(megatron_legacy.owns, files)):
        megatron_legacy.read(store, files, None)


def read_index(store: Store, files: Mapping[str, FileInfo], chosen: str | None = None) -> Index:
    """Read the dialect of the chosen file or, if it has none, that of the folder."""
    module = _module_of_file(store, files, chosen) if chosen and chosen in files else None
    if module is None:
        module, chosen = _owner(files) or dcp_metadata, None
    index: Index = module.read(store, files, chosen)
    return index


def _module_of_file(store: Store, files: Mapping[str, FileInfo], name: str) -> ModuleType | None:
    """None for a side file."""
    owner = _owner([name])
    if _owner(files) is dcp_metadata and owner is not safetensors_files:
        return dcp_metadata  # whatever else lies in a DCP folder is a part of it
    if owner and owner.IS_FIRM:
        return owner
    if signatures.is_torch_save(store.read(name, 0, signatures.POINTER_BYTES)):
        return owner or torch_files
    return owner if name.endswith(".json") or not is_checkpoint(files) else None
