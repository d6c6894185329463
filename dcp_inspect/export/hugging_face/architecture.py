"""Asks the installed transformers about a model: its weights, its ties, and how it saves them.

This is the only module that imports transformers or uses its private names. It builds only
transformers' own classes, on the meta device and offline, so no code of the base's folder runs and
nothing is downloaded.
"""

from __future__ import annotations

import inspect
import json
import re
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dcp_inspect import mention
from dcp_inspect.errors import CheckpointError, UnsupportedError
from dcp_inspect.export.hugging_face import configuration
from dcp_inspect.export.hugging_face.base_folder import CONFIG, HALF_FLOATS, TensorSpec
from dcp_inspect.export.hugging_face.configuration import Config
from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.wording import printable, quoted

if TYPE_CHECKING:
    from torch import Tensor

# These may name code, a kernel on the Hub or another file, and they change no stored weight.
_IMPLEMENTATION_FIELDS = (
    *("attn_implementation", "_attn_implementation", "_attn_implementation_internal"),
    *("experts_implementation", "_experts_implementation", "_experts_implementation_internal"),
    *("trust_remote_code", "auto_map", "fusion_config", "configuration_files"),
)


class UnknownArchitecture(Exception):
    """transformers cannot build the model. The text says why, as the end of a sentence."""


class Architecture:
    """A model without values, as `from_pretrained(base, dtype=dtype)` would build it.

    `base_names` are those in the base's files. transformers undoes on saving only the conversions
    that it made on loading them. Without any, it undoes all that it has for the model.
    """

    def __init__(self, config: Config, dtype: str | None, base_names: Collection[str]) -> None:
        self._dtype = dtype
        try:
            transformers = import_module("transformers")
        except ImportError:
            raise UnknownArchitecture("transformers is not installed") from None
        self.version: str = transformers.__version__
        try:
            with _quiet_and_offline():
                self._model = _built(transformers, config, dtype)
                self._state: dict[str, Tensor] = self._model.state_dict(keep_vars=True)
                self._note_conversions_of(base_names)
        except Exception as error:  # each model's constructor raises what it likes
            cause = printable(error, 200)
            raise UnknownArchitecture(
                f"transformers {self.version} cannot build it ({cause})"
            ) from error

    @property
    def class_name(self) -> str:
        return type(self._model).__name__

    @property
    def trunk_prefix(self) -> str:
        """What `from_pretrained` puts before the names in files that were saved without a head."""
        return f"{self._model.base_model_prefix}."

    @property
    def vocabulary_size(self) -> object:
        return getattr(self._model.config.get_text_config(), "vocab_size", None)

    @property
    def converts_weights(self) -> bool:
        """Since release 5, weights may be stacked or split as they load, and not just renamed."""
        return int(self.version.partition(".")[0]) >= 5

    @property
    def loads_differing_ties(self) -> bool:
        """Since release 5, a tie is not made where the files have two different values for it."""
        return self.converts_weights

    @cached_property
    def weights(self) -> dict[str, TensorSpec]:
        """By their names in memory, which a training job saves."""
        return _specs(self._meta_weights())

    @cached_property
    def saved_weights(self) -> dict[str, TensorSpec]:
        """By their names on disk. Both names of a tie are among them."""
        return _specs(self.as_saved(self._meta_weights()))

    @cached_property
    def tied_to(self) -> dict[str, str]:
        """For each name that `save_pretrained` leaves out as tied, the name that it keeps."""
        copies = []
        for prefix, module in self._model.named_modules(remove_duplicate=False):
            for pattern in getattr(module, "_tied_weights_keys", None) or ():
                copies.append(f"{prefix}.{pattern}" if prefix else pattern)
        groups: dict[int, list[str]] = {}
        for name, tensor in self._state.items():
            groups.setdefault(id(tensor), []).append(name)
        tied_to: dict[str, str] = {}
        for names in groups.values():
            if len(names) > 1:
                originals = [name for name in names if not _matches(name, copies)]
                kept = originals[0] if originals else max(names)
                tied_to |= {name: kept for name in names if name != kept}
        return tied_to

    @property
    def never_saved(self) -> set[str]:
        return set(self._model._keys_to_ignore_on_save or ())

    def may_be_absent(self, name: str) -> bool:
        """Whether `from_pretrained` accepts files without this weight."""
        return _matches(name, self._model._keys_to_ignore_on_load_missing or ())

    def saved_name(self, name: str) -> str:
        """The name on disk of a weight that is not split."""
        return next(iter(self.as_saved({name: self._state[name].detach()})))

    def name_in_memory(self, name: str) -> str:
        """What `from_pretrained` would call this weight, if it would only rename it."""
        if not self.converts_weights:
            for pattern, replacement in self._legacy_renames().items():
                if re.search(pattern, name):
                    return re.sub(pattern, replacement, name)
            return name
        new_name, converted_by = self._loaded_as(name, self._all_conversions)
        return name if converted_by else new_name

    def as_saved(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename and split weights as `save_pretrained` does. Lazy tensors stay lazy."""
        if not self.converts_weights:
            return {self._legacy_saved_name(name): tensor for name, tensor in weights.items()}
        loading = import_module("transformers.core_model_loading")
        try:
            with _quiet_and_offline():
                return dict(loading.revert_weight_conversion(self._model, dict(weights)))
        except CheckpointError:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"transformers {self.version} cannot give the weights of {self.class_name} the "
                f"form that they have on disk: {printable(error, 200)}. Export without "
                f"{mention.parameter('like')}."
            ) from error

    def settings(self) -> Config:
        """The configuration with its defaults, in the installed release's spelling."""
        return dict(self._model.config.to_dict())

    def computes_with_tie_setting(self) -> bool:
        """T5 and its kin scale their output if, and only if, they are configured as tied."""
        for module_class in {type(module) for module in self._model.modules()}:
            with suppress(OSError, TypeError):  # it has no source
                if "tie_word_embeddings" in inspect.getsource(module_class.forward):
                    return True
        return False

    def rotary_frequencies(self) -> list[Tensor]:
        """Those that the configuration gives. The model's own have no values, being on meta."""
        frequencies = []
        for module in self._model.modules():
            buffers = dict(module.named_buffers(recurse=False))
            if "inv_freq" in buffers and hasattr(module, "config"):
                with suppress(Exception), _quiet_and_offline():  # it takes other arguments
                    frequencies.append(type(module)(config=module.config).inv_freq)
        return frequencies

    def _meta_weights(self) -> dict[str, Tensor]:
        """In the dtypes that `from_pretrained` gives them."""
        in_float32: list[str] = []
        if self._dtype in HALF_FLOATS:
            in_float32 += self._model._keep_in_fp32_modules_strict or ()
        if self._dtype == "float16":
            in_float32 += self._model._keep_in_fp32_modules or ()
        patterns = [glob.replace("*", ".*") for glob in in_float32]
        weights = {}
        for name, tensor in self._state.items():
            is_kept = tensor.is_floating_point() and _matches(name, patterns)
            weights[name] = tensor.detach().float() if is_kept else tensor.detach()
        return weights

    def _note_conversions_of(self, base_names: Collection[str]) -> None:
        """Leave on the model what `from_pretrained` leaves there for `save_pretrained`."""
        if not base_names or not self.converts_weights:
            return
        conversions = self._new_conversions()
        # The first 5.x releases do not record use, and undo every conversion.
        if all(hasattr(conversion, "was_used") for conversion in conversions):
            for name in base_names:
                self._loaded_as(name, conversions)
            self._model._weight_conversions = [one for one in conversions if one.was_used()]

    @cached_property
    def _all_conversions(self) -> list[Any]:
        return self._new_conversions()

    def _new_conversions(self) -> list[Any]:
        mapping = import_module("transformers.conversion_mapping")
        return list(mapping.get_model_conversion_mapping(self._model))

    def _loaded_as(self, name: str, conversions: list[Any]) -> tuple[str, str | None]:
        """The new name and, if the values are converted too, the pattern that says so."""
        loading = import_module("transformers.core_model_loading")
        renamings = [one for one in conversions if isinstance(one, loading.WeightRenaming)]
        converters = [one for one in conversions if isinstance(one, loading.WeightConverter)]
        prefix = self._model.base_model_prefix
        new_name, pattern = loading.rename_source_key(
            name, renamings, converters, prefix, self._state
        )
        return new_name, pattern

    def _legacy_renames(self) -> dict[str, str]:
        """Before release 5, vision-language models had a table of patterns on disk to names."""
        return dict(getattr(self._model, "_checkpoint_conversion_mapping", None) or {})

    def _legacy_saved_name(self, name: str) -> str:
        for pattern, in_memory in self._legacy_renames().items():
            if re.search(in_memory, name):
                on_disk = re.sub(r"^\^|\(.*\)", "", pattern)
                return re.sub(in_memory, on_disk, name)
        return name


def _built(transformers: Any, config: Config, dtype: str | None) -> Any:
    import torch

    # A weight that the model still makes in float32, when asked for less, is one that it keeps so.
    dtype = dtype if dtype in HALF_FLOATS else "float32"
    fields = configuration.with_dtype(configuration.without_quantization(config), dtype)
    fields = configuration.without(fields, _IMPLEMENTATION_FIELDS)
    model_type = fields.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"it does not know the model_type {quoted(model_type)}")
    # Through a file, since reading one also decodes values such as infinity.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(fields))
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    settings.name_or_path = ""  # or no two configurations would compare equal
    settings._attn_implementation = "eager"
    model_class = _model_class(transformers, settings)
    previous = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        with torch.device("meta"):
            return model_class(settings)
    finally:
        torch.set_default_dtype(previous)


def _model_class(transformers: Any, settings: Any) -> Any:
    if settings.architectures:
        name = settings.architectures[0].removeprefix("FSDP")
        model_class = getattr(transformers, name, None)
        if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
            return model_class
        raise ValueError(f"it has no class {quoted(name)}")
    # Only a configuration that was saved without its model lacks the class.
    tasks = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM"]
    if getattr(settings, "is_decoder", False):
        tasks.remove("MASKED_LM")
    for task in (*tasks, "CAUSAL_LM"):
        classes = getattr(transformers, f"MODEL_FOR_{task}_MAPPING")
        if type(settings) in classes:
            return classes[type(settings)]
    return transformers.MODEL_MAPPING[type(settings)]


@contextmanager
def _quiet_and_offline() -> Iterator[None]:
    logging = import_module("transformers.utils.logging")
    hub: Any = import_module("huggingface_hub.constants")
    verbosity, was_offline = logging.get_verbosity(), hub.HF_HUB_OFFLINE
    logging.set_verbosity(logging.CRITICAL)
    hub.HF_HUB_OFFLINE = True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        hub.HF_HUB_OFFLINE = was_offline


def _specs(weights: Mapping[str, Tensor]) -> dict[str, TensorSpec]:
    return {
        name: TensorSpec(tuple(tensor.shape), dtype_name(tensor.dtype))
        for name, tensor in weights.items()
    }


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
