"""The edits that an export makes to a base model's config.json. Each returns a new dict.

They work on the JSON itself. A round trip through transformers would rewrite settings, such as
those of rope, in the installed release's spelling, which other loaders may silently ignore.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any

Config = dict[str, Any]

_QUANTIZATION_FIELDS = ("quantization_config", "compression_config", "quantization")
_TIE_FIELD = "tie_word_embeddings"


def parts(config: Config) -> Iterator[Config]:
    """The configuration and each one nested in it, such as a vision tower's."""
    yield config
    for name, value in config.items():
        if isinstance(value, dict) and name not in _QUANTIZATION_FIELDS:
            yield from parts(value)


def without(config: Config, fields: Collection[str]) -> Config:
    config = deepcopy(config)
    for part in parts(config):
        for field in fields:
            part.pop(field, None)
    return config


def without_quantization(config: Config) -> Config:
    return without(config, _QUANTIZATION_FIELDS)


def with_dtype(config: Config, dtype: str) -> Config:
    config = deepcopy(config)
    # transformers renamed the field in 4.56. Keep serving the releases that the base serves.
    if "dtype" not in config:
        config["dtype"] = config["torch_dtype"] = dtype
    for part in parts(config):
        for field in ("dtype", "torch_dtype"):
            if field in part:
                part[field] = dtype
    return config


def untied(config: Config) -> Config:
    config = deepcopy(config)
    config[_TIE_FIELD] = False
    _text_part(config)[_TIE_FIELD] = False
    for part in parts(config):
        if _TIE_FIELD in part:
            part[_TIE_FIELD] = False
    return config


def with_vocabulary(config: Config, old_size: int, new_size: int) -> Config:
    config = deepcopy(config)
    # A part's configuration leaves out the settings that have their default values.
    _text_part(config).setdefault("vocab_size", old_size)
    for part in parts(config):
        for field in ("vocab_size", "decoder_vocab_size"):
            if part.get(field) == old_size:
                part[field] = new_size
    return config


def vocabulary_size(config: Config) -> object:
    return _text_part(config).get("vocab_size")


def _text_part(config: Config) -> Config:
    text = config.get("text_config")
    return text if isinstance(text, dict) else config
