"""What an export holds, under which names, and what it had to leave out."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor
from math import prod
from typing import NamedTuple

from dcp_inspect.errors import (
    UNREADABLE,
    CheckpointError,
    DamageError,
    UnsupportedError,
    UsageError,
)
from dcp_inspect.export.hugging_face.base_model import BaseModel
from dcp_inspect.export.options import CASTABLE, ExportOptions
from dcp_inspect.export.selection.nesting import new_paths
from dcp_inspect.export.selection.optimizers import Optimizers
from dcp_inspect.export.selection.replacements import Replacements
from dcp_inspect.export.selection.survey import survey
from dcp_inspect.formats import dtypes
from dcp_inspect.keys.selecting import renamed, select
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.source import Source
from dcp_inspect.wording import quoted


class ExportedTensor(NamedTuple):
    key: str
    name: str
    source: Source
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * dtypes.item_size(self.dtype)


class ExportContents:
    """Decided from the metadata and a check. Keys that fail to copy join `errors` later."""

    def __init__(self, reader: Reader, options: ExportOptions, executor: Executor | None) -> None:
        self.reader, self.options = reader, options
        index = reader.index
        every_key = [*index.keys, *index.lost_keys]
        chosen = _selected(every_key, options)
        holds_objects = options.output_format != "safetensors"
        self.not_carried = [] if holds_objects else [k for k in chosen if k in index.objects]
        if len(self.not_carried) == len(chosen):
            raise UsageError(
                'No tensor is selected, and safetensors holds nothing else. Use format="torch" or '
                '"dcp" for objects.'
            )
        chosen = [key for key in chosen if holds_objects or key not in index.objects]
        names = renamed(chosen, options.rename, set(every_key))
        if options.rank is not None and index.keys:
            reader.require_holder(index.keys[0], options.rank)
        self.base = None if options.like is None else BaseModel(options.like)
        if self.base:
            names = self.base.weights(reader, names, options.rank)
            self.not_carried = []  # only the model was asked for
        self.optimizers = Optimizers(reader, names, options.rank)
        self.names = self.optimizers.names  # by key, in saved order
        self.paths = new_paths(self.names, index.paths) if holds_objects else {}  # by new name
        self.replacements = Replacements(options.replace, index, self.names)
        self.survey = survey(reader, options, list(self.names), executor)
        self.errors: dict[str, CheckpointError] = {}
        self.planned: list[ExportedTensor] = []
        for error in self.survey.blind_spots.values():
            self._require_salvage(error)
        for key in self.names:
            try:
                self._plan(key)
            except UNREADABLE as error:
                self.lose(key, error)

    def tensors(self) -> list[ExportedTensor]:
        return [tensor for tensor in self.planned if tensor.key not in self.errors]

    def objects(self) -> list[str]:
        others = {*self.errors, *(tensor.key for tensor in self.planned)}
        return [key for key in self.names if key not in others]

    def lose(self, key: str, error: CheckpointError) -> None:
        """Without `salvage`, the first loss ends the export. With it, the last one does."""
        self._require_salvage(error)
        self.errors.setdefault(key, error)
        if len(self.errors) == len(self.names):
            first = next(iter(self.errors.values()))
            message = f"There is nothing to salvage: no selected key can be read. {first}"
            raise DamageError(message, damage_code(first))

    def _require_salvage(self, error: CheckpointError) -> None:
        if not self.options.salvage:
            hint = " Nothing was written; salvage=True exports the keys that do read."
            error.args = (f"{error}{hint}", *error.args[1:])
            raise error

    def _plan(self, key: str) -> None:
        if key in self.survey.lost:
            raise self.survey.lost[key]
        if key in self.reader.index_for(key, self.options.rank).objects:
            return
        source = self.replacements.tensors.get(key)
        if source is None:
            source = self.reader.source(key, rank=self.options.rank)
        if source.dtype not in dtypes.NAMES or source.dtype.startswith(("qint", "quint")):
            raise UnsupportedError(
                f"{quoted(key)} has the dtype {quoted(source.dtype)}, which is quantized or "
                "unknown to this release, and cannot be exported."
            )
        cast = self.options.cast_dtype if source.dtype in CASTABLE else None
        self.planned.append(ExportedTensor(key, self.names[key], source, cast or source.dtype))


def damage_code(error: CheckpointError) -> str:
    """The code that `check` has for it or, if it is no damage, a word for what it is."""
    if isinstance(error, DamageError):
        return error.code
    return "copies-differ" if isinstance(error, ValueError) else "unsupported"


def _selected(keys: Sequence[str], options: ExportOptions) -> list[str]:
    excluded = set(select(keys, options.exclude)) if options.exclude else set()
    chosen = [key for key in select(keys, options.keys) if key not in excluded]
    if not chosen:
        cause = "`exclude` leaves out every selected key" if excluded else "the checkpoint is empty"
        raise UsageError(f"There is nothing to export: {cause}.")
    return chosen
