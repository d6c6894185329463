"""Decides what a `like=` export holds. `ExportContents` and the safetensors writer call it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from dcp_inspect import mention
from dcp_inspect.errors import UsageError
from dcp_inspect.export.codes import CODES
from dcp_inspect.export.exported_tensor import ExportedTensor
from dcp_inspect.export.hugging_face import configuration, namings, ties
from dcp_inspect.export.hugging_face.architecture import Architecture, UnknownArchitecture
from dcp_inspect.export.hugging_face.base_folder import (
    CONFIG,
    BaseFolder,
    TensorSpec,
)
from dcp_inspect.export.hugging_face.configuration import Config
from dcp_inspect.export.hugging_face.fitting import Candidates, Fit
from dcp_inspect.export.hugging_face.namings import Naming
from dcp_inspect.export.hugging_face.precision import Precision
from dcp_inspect.export.hugging_face.settings import differing_settings
from dcp_inspect.export.options import ExportOptions
from dcp_inspect.findings import Aspect, Finding
from dcp_inspect.storage.paths import PathLike
from dcp_inspect.values.reader import Origin, Reader
from dcp_inspect.values.source import Source
from dcp_inspect.wording import quoted, some

_SAVED_BY_TRANSFORMERS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")


class MisfitError(UsageError):
    """The checkpoint's weights are not those of the base's model."""


class ModelFolder:
    """The trained model, as a folder like the base's. It raises if the two do not fit.

    `names` has the new names of the selected keys, and `origin` says where a key's values are.
    """

    def __init__(
        self,
        like: PathLike,
        reader: Reader,
        names: Mapping[str, str],
        origin: Callable[[str], Origin],
        options: ExportOptions,
    ) -> None:
        self._reader, self._origin, self._cast = reader, origin, options.cast_dtype
        self._base = BaseFolder(like)
        self._candidates = Candidates(reader.index, names)
        self.findings: list[Finding] = []
        self._unknown_because = ""
        self._config = self._base.config
        self._model = self._architecture(self._config)

        fit = self._best_fit()
        if fit.faults:
            fit = self._fit_with_resized_vocabulary(fit)
        self._naming = fit.naming
        self._is_quantized = fit.naming.kind == "base files" and self._base.is_quantized
        self.keys = self._keys_to_store(fit)
        """The checkpoint's key for each weight, by its name before it is converted for the disk."""

        self._note_left_out(fit)
        self._precision = Precision(self._cast, self._base, self._model, self._is_quantized)
        if self._precision.is_blind:
            self._note_blind_cast()
        used = set(fit.keys.values())
        unused = [key for key in self._candidates.keys.values() if key not in used]
        self.findings += differing_settings(reader, unused, options.rank, self._config, self._model)

    def tensors(self) -> list[ExportedTensor]:
        """With the names, splits and dtypes that they have on disk. Nothing is read."""
        exported = []
        for name, (keys, source) in self._on_disk().items():
            dtype = self._precision.dtype(name, source.dtype)
            exported.append(ExportedTensor(keys[0], name, source, dtype, keys[1:]))
        return exported

    def companions(self, tensors: Iterable[ExportedTensor]) -> Iterator[tuple[str, bytes]]:
        """The name and bytes of each file beside the weights."""
        config = configuration.without(self._config, ["transformers_weights"])  # a file's name
        if not self._is_quantized:
            config = configuration.without_quantization(config)
        specs = [TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
        dtype = self._precision.configured_dtype(specs)
        if dtype:
            config = configuration.with_dtype(config, dtype)
        if self._model and not config.get("architectures"):
            config["architectures"] = [self._model.class_name]
        yield CONFIG, json.dumps(config, indent=2).encode() + b"\n"
        yield from self._base.companions(self._is_quantized)

    def not_checked(self) -> Iterator[Aspect]:
        text = "that training used the base's settings which no weight shows, such as rope's"
        yield Aspect("base-settings", text)
        if self._model is None:
            text = f"the weights against the model's class, since {self._unknown_because}"
            yield Aspect("model-class", text)

    def _architecture(self, config: Config) -> Architecture | None:
        # A quantized base has other tensors than the plain model that transformers builds.
        base_names = () if self._base.is_quantized else self._base.tensors
        try:
            return Architecture(config, self._cast, base_names)
        except UnknownArchitecture as cause:
            self._unknown_because = str(cause)
            return None

    def _namings(self) -> list[Naming]:
        """In the order in which they are preferred, if several fit."""
        found = []
        if self._model:
            found = [namings.in_memory(self._model), namings.as_saved(self._model)]
            # Some conversions keep names and shapes. Files from `save_pretrained` have had them.
            if self._is_source_a_model_folder():
                found.reverse()
        if self._base.tensors and self._base_files_can_judge():
            found.append(namings.of_base_files(self._base))
        return found

    def _is_source_a_model_folder(self) -> bool:
        readers = {self._reader}
        for origins in (self._reader.origins() or {}).values():
            readers.update(origin.reader for origin in origins)
        for reader in readers:
            has_weights = any(map(_SAVED_BY_TRANSFORMERS.fullmatch, reader.index.file_names))
            if has_weights and CONFIG in reader.index.listing:
                return True
        return False

    def _base_files_can_judge(self) -> bool:
        has_own_code = "auto_map" in self._config
        if self._model is None or has_own_code or self._base.is_quantized:
            return True
        return namings.base_files_fit_their_config(self._base, self._model)

    def _best_fit(self) -> Fit:
        fits = []
        for naming in self._namings():
            fit = self._candidates.fit(naming)
            if not fit.faults and not fit.left_out:
                return fit
            fits.append(fit)
        if not fits:
            raise UsageError(
                f"{self._base.store.quoted()} has no weights that can be read, and "
                f"{self._unknown_because}. One of the two has to say which weights the model needs."
            )
        return min(fits, key=lambda fit: (fit.faults, len(fit.left_out)))

    def _fit_with_resized_vocabulary(self, fit: Fit) -> Fit:
        """Follow `resize_token_embeddings`. Any other fault is refused."""
        model = self._model
        size = model.vocabulary_size if model else configuration.vocabulary_size(self._config)
        change = self._candidates.resized(fit)
        if change is None or change[0] != size:
            raise self._refusal(fit)
        old, new = change
        token_count = self._base.token_count()
        if new < old and (token_count is None or new < token_count):
            raise self._refusal(fit)  # the base's tokenizer would give ids that have no row
        self._config = configuration.with_vocabulary(self._config, old, new)
        if model:
            self._model = self._architecture(self._config)
            resized = self._best_fit()
        else:
            resized = self._candidates.fit(_with_size(fit.naming, old, new))
        if resized.faults:
            raise self._refusal(fit)
        message = (
            f"The model has {new:,} tokens and the base has {old:,}. The configuration says "
            f"{new:,}, but the tokenizer is the base's."
        )
        fix = "If training added tokens, save its tokenizer into the export."
        self.findings.append(CODES.finding("vocabulary-resized", message, fix))
        return resized

    def _keys_to_store(self, fit: Fit) -> dict[str, str]:
        """A tied weight is stored once, unless training has made its names differ."""
        tied_to = fit.naming.tied_to
        keys = ties.with_tied_names(fit.keys, tied_to)
        differing = ties.differing(keys, tied_to, self._source)
        dropped = set(tied_to)
        if differing:
            dropped = self._untie(fit.naming, differing, keys)
        dropped.update(fit.naming.never_saved)
        return {name: key for name, key in keys.items() if name not in dropped}

    def _untie(self, naming: Naming, differing: list[str], keys: Mapping[str, str]) -> set[str]:
        """Configure the model to load both values. Returns the names that need no copy."""
        key, other = keys[differing[0]], keys[naming.tied_to[differing[0]]]
        difference = f"The base ties {some([key, other])}, but their values differ."
        fix = "If they were meant to stay tied, look at how the training job builds the model."
        config = configuration.untied(self._config)
        still_tied = self._ties_with(config, naming)
        if still_tied is not None and still_tied.isdisjoint(differing):
            self._config = config
            message = f"{difference} Both were kept, and the configuration no longer ties them."
            self.findings.append(CODES.finding("weights-untied", message, fix, key))
            return set()  # releases differ on which ties remain, so every name is stored
        if self._model is None or not self._model.loads_differing_ties:
            raise UsageError(
                f"{difference} Untying them in the configuration could change what the model "
                "computes. Install transformers 5, which loads both as they are, or give a base "
                "whose configuration does not tie them."
            )
        # Flan-T5 is stored so: transformers 5 calls it tied, and finds two values.
        if not self._base.tensors.keys() >= set(differing):
            message = (
                f"{difference} Both were kept. The configuration has to tie them to compute the "
                "same, so transformers 5 loads both, but other loaders may use only one."
            )
            self.findings.append(CODES.finding("weights-untied", message, fix, key))
        return set(naming.tied_to) - set(differing)

    def _ties_with(self, untied: Config, naming: Naming) -> set[str] | None:
        """The names that this configuration ties. None if it may compute something else."""
        if self._model is None:
            return None if self._config.get("is_encoder_decoder") else set()
        model = self._architecture(untied)
        if model is None or model.computes_with_tie_setting():
            return None
        if configuration.untied(model.settings()) != configuration.untied(self._model.settings()):
            return None
        if naming.kind == "in memory":
            return set(model.tied_to)
        return set(namings.as_saved(model).tied_to)

    def _on_disk(self) -> dict[str, tuple[tuple[str, ...], Source]]:
        """For each name on disk, the keys that it is made from, and its values."""
        if self._model is None or self._naming.kind != "in memory":
            return {name: ((key,), self._source(key)) for name, key in self.keys.items()}
        from dcp_inspect.values.lazy.state import lazy_values
        from dcp_inspect.values.lazy.tensor import origins_of, source_of

        weights = {}
        for name, key in self.keys.items():
            # One at a time, so that each remembers its own key, even if they share memory.
            origin = self._origin(key)
            weights[name] = lazy_values(origin.reader, [key], origin.rank)[key]
        on_disk = {}
        for name, tensor in self._model.as_saved(weights).items():
            keys = tuple(origin.key for origin in origins_of(tensor))
            on_disk[name] = keys or (name,), source_of(tensor)
        return on_disk

    def _note_blind_cast(self) -> None:
        message = (
            f"Every weight was cast to {self._cast}, though some models need a few in float32, "
            "such as a router's bias. The base's files do not show which, and "
            f"{self._unknown_because}."
        )
        fix = (
            "Install a transformers that knows the model, or export without "
            f"{mention.parameter('dtype')}."
        )
        self.findings.append(CODES.finding("float32-weights-unknown", message, fix))

    def _note_left_out(self, fit: Fit) -> None:
        copies = self._heads_that_copy_the_embedding(fit) if self._model is None else set()
        left_out = [key for key in fit.left_out if key not in copies]
        if left_out:
            message = f"The base model has no place for {some(left_out, 10)}."
            fix = "If the model needs these, give a base of the class that was trained."
            self.findings.append(CODES.finding("weights-left-out", message, fix))

    def _heads_that_copy_the_embedding(self, fit: Fit) -> set[str]:
        """A base's files lack the second name of a tie, which only the model's class could give."""
        tensors = self._reader.index.tensors
        embeddings = [key for name, key in fit.keys.items() if namings.EMBEDDING.fullmatch(name)]
        if not embeddings:
            return set()
        embedding = embeddings[0]
        heads = [key for key in fit.left_out if tensors[key].shape == tensors[embedding].shape]
        keys = {key: key for key in (embedding, *heads)}
        differing = ties.differing(keys, dict.fromkeys(heads, embedding), self._source)
        if differing:
            raise MisfitError(
                f"The base's files have no place for {some(differing)}, which may be a head that "
                f"training untied from {quoted(embedding)}. That cannot be told, since "
                f"{self._unknown_because}. Give a base that does not tie them or, if the model "
                f"does not need it, leave it out with {mention.parameter('exclude')}."
            )
        return set(heads)

    def _source(self, key: str) -> Source:
        return self._origin(key).source

    def _refusal(self, fit: Fit) -> MisfitError:
        cure = (
            "Give the base that it was trained from, or cure the keys with "
            f"{mention.parameter('rename')}, {mention.parameter('exclude')} or an edit of "
            "state_dict(lazy=True)."
        )
        if any("lora_" in key for key in self._reader.index.tensors):
            cure = "The checkpoint holds LoRA adapters: merge them into the weights first."
        elif self._model is None:
            cure += (
                " Only the base's files were compared, whose names may differ from those that a "
                f"training job saves, since {self._unknown_because}."
            )
        elif not self._model.converts_weights:
            cure += (
                f" If the job had transformers 5, install that in place of {self._model.version}."
            )
        return MisfitError(
            f"The checkpoint does not fit the model in {self._base.store.quoted()}, so nothing was "
            f"written. {self._candidates.faults_text(fit)} {cure}"
        )


def _with_size(naming: Naming, old: int, new: int) -> Naming:
    weights = {}
    for name, spec in naming.weights.items():
        shape = tuple(new if size == old else size for size in spec.shape)
        weights[name] = TensorSpec(shape, spec.dtype)
    return replace(naming, weights=weights)
