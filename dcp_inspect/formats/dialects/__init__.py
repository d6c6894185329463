"""The kinds of checkpoint. Each is a module here that fills the same index.

A module has `owns(name)`, whether a file of this name is part of such a checkpoint, and
`read(store, files, chosen)`, where `chosen` is the file that the user pointed at, if any.
"""

from collections.abc import Iterable, Mapping

from dcp_inspect.formats.dialects import dcp_metadata, safetensors_files
from dcp_inspect.formats.index import Index
from dcp_inspect.storage.store import FileInfo, Store

# Where a folder has files of several, the first is meant.
_MODULES = (dcp_metadata, safetensors_files)


def is_checkpoint(names: Iterable[str]) -> bool:
    """Whether a folder with these files holds a checkpoint, or the remains of one."""
    return any(module.owns(name) for name in names for module in _MODULES)


def read_index(store: Store, files: Mapping[str, FileInfo], chosen: str | None = None) -> Index:
    """Read the dialect of the chosen file or, if it has none, that of the folder."""
    owners = [module for module in _MODULES if chosen and chosen in files and module.owns(chosen)]
    owners += [module for module in _MODULES if any(map(module.owns, files))]
    index: Index = (owners or _MODULES)[0].read(store, files, chosen)
    return index
