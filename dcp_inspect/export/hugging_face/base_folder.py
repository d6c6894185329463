"""Reads the folder that `like` names: its configuration, its tensors' headers and its tokenizer."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from dcp_inspect import mention
from dcp_inspect.errors import CheckpointError, NotFoundError, StorageError, UsageError
from dcp_inspect.export.hugging_face.configuration import Config, parts
from dcp_inspect.formats.locate import open_index
from dcp_inspect.storage.paths import PathLike, store_at
from dcp_inspect.storage.store import with_subfolders

CONFIG = "config.json"
HALF_FLOATS = ("bfloat16", "float16")
PLAIN_FLOATS = ("float64", "float32", *HALF_FLOATS)

_COMPANION = re.compile(r"[^.].*\.(json|txt|model(\.v\d+)?|jinja|tiktoken|spm|vocab|bpe|codes|py)")
_NO_COMPANION = re.compile(
    r".*\.index(\.\w+)?\.json|(config|adapter_config|trainer_state|dcp_inspect\..*)\.json"
)
# Those of ModelOpt, GPTQ, AWQ and others. vLLM reads them if config.json has no such settings.
_QUANTIZATION_FILE = re.compile(r"(hf_)?quant(ize|ization)?_config\.json")
_COUNT_OF_MODULES = re.compile(r".*(layers?|blocks|experts|depth)")
_MOST_MODULES = 100_000
_MOST_LEVELS = 50


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class BaseFolder:
    def __init__(self, path: PathLike) -> None:
        self.store = store_at(path)
        listing = self.store.list()
        if listing is None or CONFIG not in listing.files:
            raise NotFoundError(
                f"{mention.parameter('like')} takes a model's folder with {CONFIG} in it, and "
                f"{self.store.quoted()} is none. For a model on the Hub, pass "
                "huggingface_hub.snapshot_download(name)."
            )
        self._files = with_subfolders(self.store, listing.files, ["additional_chat_templates/"])
        self.config = parsed_config(self._read(CONFIG), self.store.quoted(CONFIG))
        self.tensors = self._stored_tensors(path)
        """By name. It is empty if the folder has no weights, or not all of them."""

    @property
    def is_quantized(self) -> bool:
        """By its tensors. A configuration may also ask to quantize plain ones as they load."""
        unquantized = (*PLAIN_FLOATS, "int64", "bool")
        return any(spec.dtype not in unquantized for spec in self.tensors.values())

    def companions(self, keep_quantization: bool) -> Iterator[tuple[str, bytes]]:
        """The files that go with the weights, apart from the configuration."""
        for name in sorted(self._files):
            if not _COMPANION.fullmatch(name) or _NO_COMPANION.fullmatch(name):
                continue
            if keep_quantization or not _QUANTIZATION_FILE.fullmatch(name):
                yield name, self._read(name)

    def token_count(self) -> int | None:
        """One more than the tokenizer's largest id, if a tokenizer.json tells."""
        try:
            tokenizer = json.loads(self._read("tokenizer.json"))
            vocabulary = tokenizer["model"]["vocab"]
            ids = [token["id"] for token in tokenizer.get("added_tokens", ())]
            ids += vocabulary.values() if isinstance(vocabulary, dict) else [len(vocabulary) - 1]
            return int(max(ids)) + 1
        except (KeyError, TypeError, ValueError, RecursionError):
            return None

    def _read(self, name: str) -> bytes:
        return self.store.read(name, 0, self._files[name].size)

    def _stored_tensors(self, path: PathLike) -> dict[str, TensorSpec]:
        try:
            store, index = open_index(path)
        except StorageError:
            raise
        except CheckpointError:
            return {}
        # A checkpoint in a subfolder is not the base's weights.
        if store.location != self.store.location or index.lost_keys or index.unreadable_files:
            return {}
        return {name: TensorSpec(entry.shape, entry.dtype) for name, entry in index.tensors.items()}


def parsed_config(data: bytes, where: str) -> Config:
    """Refuses what no model has, since building one from it could take for ever."""
    try:
        config = json.loads(data)
        if not isinstance(config, dict):
            raise ValueError(f"it holds a {type(config).__name__}")
        nested = list(parts(config))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is no JSON object ({error}). Copy it again.") from None
    if _depth(config) > _MOST_LEVELS:
        raise UsageError(f"{where} is nested past the limit of {_MOST_LEVELS} levels.")
    for part in nested:
        for field, value in part.items():
            if _COUNT_OF_MODULES.fullmatch(field) and type(value) is int and value > _MOST_MODULES:
                raise UsageError(
                    f"{where} asks for {value:,} layers or experts, which is past the limit of "
                    f"{_MOST_MODULES:,}."
                )
    return config


def _depth(config: Config) -> int:
    depth = 0
    level: list[object] = [config]
    while level:
        depth += 1
        below: list[object] = []
        for value in level:
            if isinstance(value, dict):
                below += value.values()
            elif isinstance(value, list):
                below += value
        level = below
    return depth
