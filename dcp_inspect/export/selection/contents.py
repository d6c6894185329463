"""What an export holds, under which names, and what it had to leave out.

`run.export` makes one `ExportContents`. A writer copies what it lists, and the report reads it.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor

from dcp_inspect import mention
from dcp_inspect.errors import (
    UNREADABLE,
    CheckpointError,
    DamageError,
    UnsupportedError,
    UsageError,
)
from dcp_inspect.export.exported_tensor import ExportedTensor, cast_dtype
from dcp_inspect.export.hugging_face.model_folder import MisfitError, ModelFolder
from dcp_inspect.export.lightning import META_FILE, LightningFile, lightning_file
from dcp_inspect.export.options import ExportOptions
from dcp_inspect.export.selection.nesting import new_paths
from dcp_inspect.export.selection.optimizers import Optimizers
from dcp_inspect.export.selection.replacements import Replacements
from dcp_inspect.export.selection.survey import survey
from dcp_inspect.formats import dtypes
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.keys.selecting import KeyPath, renamed, select
from dcp_inspect.storage.paths import PathLike
from dcp_inspect.values.reader import Origin, Reader
from dcp_inspect.wording import quoted


class ExportContents:
    """Decided from the metadata and a check. Keys that fail to copy join `errors` later."""

    def __init__(self, reader: Reader, options: ExportOptions, executor: Executor | None) -> None:
        self.reader, self.options = reader, options
        self.errors: dict[str, CheckpointError] = {}
        """Why a salvage left out each of these keys."""
        self.not_carried: list[str] = []
        """The selected objects that the format cannot hold."""
        self.replacements = Replacements(options.replace, reader.index)

        names = self._selected_names()
        self.base: ModelFolder | None = None
        """The Hugging Face model that `like` names, which the export must fit."""
        if options.like is not None:
            self.base = self._model_folder(options.like, names)
            weights = set(self.base.keys.values())
            names = {key: name for key, name in names.items() if key in weights}
            self.not_carried = []  # only the model was asked for
        self.optimizers = Optimizers(reader, names, options.rank)
        self.names = self.optimizers.names
        """The new name of each exported key, in saved order. `like` may convert tensors further."""
        self.replacements.require_exported(self.names)
        self.paths: dict[str, KeyPath] = {}
        """The place of each new name in the nested state dict."""
        if options.output_format != "safetensors":
            self.paths = new_paths(self.names, reader.index.paths)

        self.survey = survey(reader, options, list(self.names), executor)
        self.blind_spots = dict(self.survey.blind_spots)
        """By file, the damage that hides keys altogether."""
        for error in self.blind_spots.values():
            self._require_salvage(error)
        self.lightning = self._lightning_file()
        if self.lightning:
            self._move_keys_for(self.lightning)
        self.planned = self._planned_tensors()

    def tensors(self) -> list[ExportedTensor]:
        return [tensor for tensor in self.planned if tensor.key not in self.errors]

    def objects(self) -> list[str]:
        others = set(self.errors)
        for tensor in self.planned:
            others.update((tensor.key, *tensor.other_keys))
        return [key for key in self.names if key not in others]

    def lose(self, key: str, error: CheckpointError) -> None:
        """Leave out a key that cannot be read. Raises without `salvage`, or if no key is left."""
        self._require_salvage(error)
        self.errors.setdefault(key, error)
        if len(self.errors) == len(self.names):
            first = next(iter(self.errors.values()))
            message = f"There is nothing to salvage: no selected key can be read. {first}"
            raise DamageError(message, damage_code(first))

    def _require_salvage(self, error: CheckpointError) -> None:
        if self.options.salvage:
            return
        hint = ""
        if not self.base:
            hint = f"; {mention.option('salvage', True)} exports the keys that do read"
        error.args = (f"{error} Nothing was written{hint}.", *error.args[1:])
        raise error

    def _selected_names(self) -> dict[str, str]:
        """The new name of each key that is selected, and that the format can hold."""
        index, options = self.reader.index, self.options
        every_key = [*index.keys, *index.lost_keys]
        chosen = _selected(every_key, options)
        if options.output_format == "safetensors":
            self.not_carried = [key for key in chosen if key in index.objects]
            chosen = [key for key in chosen if key not in index.objects]
            if not chosen:
                raise UsageError(
                    "No tensor is selected, and safetensors holds nothing else. Use "
                    f'{mention.option("format", "torch")} or "dcp" for objects.'
                )
        if options.rank is not None and index.keys:
            self.reader.require_holder(index.keys[0], options.rank)
        return renamed(chosen, options.rename, set(every_key))

    def _origin(self, key: str) -> Origin:
        """Where a tensor's values are: in the checkpoint, or in what replaces them."""
        return self.replacements.tensors.get(key) or Origin(self.reader, key, self.options.rank)

    def _model_folder(self, like: PathLike, names: dict[str, str]) -> ModelFolder:
        try:
            return ModelFolder(like, self.reader, names, self._origin, self.options)
        except MisfitError:
            # Weights that are lost, or were saved without values, also look missing or misshapen.
            roles = tensor_roles(self.reader.index)
            keys = [key for key in names if roles.get(key) != "optimizer"]
            health = survey(self.reader, self.options, keys, self.options.executor)
            causes = [*health.blind_spots.values(), *health.lost.values()]
            if causes:
                raise causes[0] from None
            raise

    def _lightning_file(self) -> LightningFile | None:
        try:
            return lightning_file(self.reader, self.options, self.paths)
        except DamageError as error:
            self._require_salvage(error)
            self.blind_spots[META_FILE] = error
            return None

    def _move_keys_for(self, lightning: LightningFile) -> None:
        names, paths = {}, {}
        for key, name in self.names.items():
            path = lightning.place(self.paths[name])
            names[key] = name if path == self.paths[name] else ".".join(map(str, path))
            paths[names[key]] = path
        if len(paths) == len(self.paths):  # else two keys would take one place, so none moves
            self.names, self.paths = names, paths

    def _planned_tensors(self) -> list[ExportedTensor]:
        planned = []
        for key, name in self.names.items():
            try:
                if key in self.survey.lost:
                    raise self.survey.lost[key]
                if key not in self.reader.index_for(key, self.options.rank).objects:
                    planned.append(self._planned_tensor(key, name))
            except UNREADABLE as error:
                self.lose(key, error)
        # Every key reads, or `like` would have raised by now.
        return self.base.tensors() if self.base else planned

    def _planned_tensor(self, key: str, name: str) -> ExportedTensor:
        source = self._origin(key).source
        if source.dtype not in dtypes.NAMES or source.dtype.startswith(("qint", "quint")):
            raise UnsupportedError(
                f"{quoted(key)} has the dtype {quoted(source.dtype)}, which is quantized or "
                "unknown to this release, and cannot be exported."
            )
        return ExportedTensor(key, name, source, cast_dtype(source.dtype, self.options.cast_dtype))


def damage_code(error: CheckpointError) -> str:
    """The code that `check` has for it or, if it is no damage, a word for what it is."""
    if isinstance(error, DamageError):
        return error.code
    return "copies-differ" if isinstance(error, ValueError) else "unsupported"


def _selected(keys: Sequence[str], options: ExportOptions) -> list[str]:
    excluded = set(select(keys, options.exclude)) if options.exclude else set()
    chosen = [key for key in select(keys, options.keys) if key not in excluded]
    if not chosen:
        cause = "the checkpoint is empty"
        if excluded:
            cause = f"{mention.parameter('exclude')} leaves out every selected key"
        raise UsageError(f"There is nothing to export: {cause}.")
    return chosen
