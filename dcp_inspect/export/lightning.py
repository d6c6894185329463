"""Turns Lightning's folder into the single file that Lightning loads, in a torch export.

Lightning saves the weights and optimizers with DCP, and all else, such as the hyperparameters and
the step, in a meta.pt beside them. Its single file holds both. A Trainer's also has the weights
under "state_dict" and the optimizers in a list. `ExportContents` asks where keys go, and the torch
writer merges meta.pt.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dcp_inspect.export.options import ExportOptions
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.storage.memory import MemoryStore
from dcp_inspect.values.reader import Reader

META_FILE = "meta.pt"
_TRAINER_MARK = "pytorch-lightning_version"
_WEIGHTS, _FSDP_WEIGHTS, _OPTIMIZERS = "state_dict", "model", "optimizer_states"
_OPTIMIZER = re.compile(r"optimizer_(0|[1-9][0-9]{0,3})")


@dataclass(frozen=True)
class LightningFile:
    meta: ItemBytes
    """The verified bytes of meta.pt, which holds a dict."""
    is_from_trainer: bool
    """Fabric's entries are the user's own, and keep their places."""

    def place(self, path: KeyPath) -> KeyPath:
        if not self.is_from_trainer:
            return path
        top, *rest = path
        if top == _FSDP_WEIGHTS:
            return (_WEIGHTS, *rest)
        optimizer = _OPTIMIZER.fullmatch(str(top))
        return (_OPTIMIZERS, int(optimizer[1]), *rest) if optimizer else path

    def restore_empty_state(self, state: dict[str, Any]) -> None:
        """DCP drops an empty dict, such as plain SGD's state, which `load_state_dict` needs."""
        optimizers = state.get(_OPTIMIZERS, ()) if self.is_from_trainer else state.values()
        for optimizer in optimizers:
            if isinstance(optimizer, dict) and "param_groups" in optimizer:
                optimizer.setdefault("state", {})


def lightning_file(
    reader: Reader, options: ExportOptions, paths: Mapping[str, KeyPath]
) -> LightningFile | None:
    """None unless the source is Lightning's folder, and the export still has its shape."""
    if options.output_format != "torch" or META_FILE not in reader.side_files():
        return None
    is_whole = options.keys is None and options.rename is None
    has_weights = any(path[0] in (_WEIGHTS, _FSDP_WEIGHTS) for path in paths.values())
    if not is_whole and not has_weights:
        return None
    entries = reader.side_file(META_FILE, False)
    if not isinstance(entries, dict):
        return None
    is_from_trainer = _TRAINER_MARK in entries
    if not is_from_trainer and not is_whole:
        return None
    data = reader.side_file(META_FILE, True)
    meta = ItemBytes(MemoryStore({META_FILE: data}), Item.of_file(META_FILE, len(data)))
    return LightningFile(meta, is_from_trainer)
