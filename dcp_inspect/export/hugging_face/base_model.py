"""`like=`: fit an export to a Hugging Face model folder, so that `from_pretrained` loads it.

A model may go by two sets of names: those in the base's weight files, and those of the model in
memory, which a training job saves. transformers stacks a layer's experts as it loads them, for
example. It loads either set, and only transformers itself knows the second.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np

from dcp_inspect.errors import CheckpointError, NotFoundError, StorageError, UsageError
from dcp_inspect.export.codes import CODES
from dcp_inspect.findings import Finding
from dcp_inspect.formats.locate import open_index
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.storage.paths import PathLike, store_at
from dcp_inspect.storage.store import with_subfolders
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, answered, scan
from dcp_inspect.values.source import Source, row_major_slabs
from dcp_inspect.wording import counted, quoted, shape_text, some

_CONFIG, _HEAD = "config.json", "lm_head.weight"
_COMPANION = re.compile(r"[^.].*\.(json|txt|model(\.v\d+)?|jinja|tiktoken|spm|vocab|bpe|codes|py)")
_NO_COMPANION = re.compile(
    r".*\.index(\.\w+)?\.json|(adapter_config|trainer_state|dcp_inspect\..*)\.json"
)
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|tok_embeddings|shared)\.weight")
# Older releases saved these, and every release computes them afresh.
_COMPUTED = re.compile(
    r".*\.(inv_freq|(cos|sin)_cached|position_ids|masked_bias|att(n|ention)\.bias|_extra_state)"
)
_LAYER = re.compile(r"(?<![^.])\d+(\..*|$)")  # a layer's number, and what follows it
_LOADABLE_DTYPES = ("float64", "float32", "bfloat16", "float16")
_LISTED = 40


class _Naming(NamedTuple):
    shapes: Mapping[str, tuple[int, ...]]
    tied_to: Mapping[str, str]  # names that need not be stored, with the one that is
    is_stored: bool  # whether these are the base's own files, which may be quantized


class _Fit(NamedTuple):
    naming: _Naming
    keys: dict[str, str]  # by the model's name
    missing: list[str]
    reshaped: list[str]
    surplus: list[str]  # keys that belong to the model, but have no place in the base

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.reshaped) + len(self.surplus)


class BaseModel:
    def __init__(self, folder: PathLike) -> None:
        self._folder, self._store = folder, store_at(folder)
        listing = self._store.list()
        if listing is None or _CONFIG not in listing.files:
            raise NotFoundError(
                f"`like` takes a model's folder with {_CONFIG} in it, and {self._store.quoted()} "
                "is none. For a model on the Hub, pass huggingface_hub.snapshot_download(name)."
            )
        self._files = with_subfolders(self._store, listing.files, ["additional_chat_templates/"])
        try:
            self._config = dict(json.loads(self._read(_CONFIG)))
        except (ValueError, TypeError, RecursionError) as error:
            where = self._store.quoted(_CONFIG)
            raise UsageError(f"{where} is no JSON object ({error}). Copy it again.") from None
        self.findings: list[Finding] = []

    def weights(self, reader: Reader, names: Mapping[str, str], rank: int | None) -> dict[str, str]:
        """Of the keys in `names`, those of the model, each with the name that the model has."""
        roles = tensor_roles(reader.index)
        keys = [key for key in names if roles.get(key, "optimizer") != "optimizer"]
        plain = {".".join(unwrapped(names[key])): key for key in keys}
        needed = [key for key in keys if roles[key] == "model" and not _COMPUTED.fullmatch(key)]

        def left_out(fit: _Fit) -> list[str]:
            used = set(fit.keys.values())
            return [key for key in needed if key not in used]

        # The base's files lack the second name of a tied weight, which training may have untied.
        fits = []
        for naming in self._namings():
            fits.append(_fit(naming, plain, reader, roles))
            if not fits[-1].faults and not left_out(fits[-1]):
                break
        fit = min(fits, key=lambda fit: (fit.faults, len(left_out(fit))), default=None)
        if fit is None or fit.faults:
            raise self._refusal(fit, reader)
        if not fit.naming.is_stored:
            self._config.pop("quantization_config", None)
        if unused := left_out(fit):
            message = f"The base model has no place for {some(unused, 10)}."
            fix = "If the model needs these, give a base of the class that was trained."
            self.findings.append(CODES.finding("weights-left-out", message, fix))
        found = self._with_ties(fit, reader, rank)
        by_key = {key: name for name, key in found.items()}
        return {key: by_key[key] for key in keys if key in by_key}

    def companions(self, tensors: list[tuple[str, tuple[int, ...]]]) -> Iterator[tuple[str, bytes]]:
        """The configuration, with the dtype of most of these values, and the tokenizer's files."""
        counts = Counter[str]()
        for dtype, shape in tensors:
            counts[dtype] += prod(shape) * (dtype in _LOADABLE_DTYPES)
        if +counts:
            dtype = counts.most_common(1)[0][0]
            # transformers renamed the field in 4.56.
            self._config |= {"dtype": dtype, "torch_dtype": dtype}
            _set_everywhere(self._config, ("dtype", "torch_dtype"), dtype)
        self._config.pop("transformers_weights", None)  # the name of one of the base's files
        yield _CONFIG, json.dumps(self._config, indent=2).encode() + b"\n"
        for name in sorted(self._files):
            if name != _CONFIG and _COMPANION.fullmatch(name) and not _NO_COMPANION.fullmatch(name):
                yield name, self._read(name)

    def _read(self, name: str) -> bytes:
        return self._store.read(name, 0, self._files[name].size)

    def _namings(self) -> Iterator[_Naming]:
        for naming in (self._stored_naming, self._live_naming):
            if found := naming():
                yield found

    def _stored_naming(self) -> _Naming | None:
        try:
            store, index = open_index(self._folder)
        except StorageError:
            raise
        except CheckpointError:
            return None
        if store.location != self._store.location or index.lost_keys or index.unreadable_files:
            return None
        shapes = {k: t.shape for k, t in index.tensors.items() if not _COMPUTED.fullmatch(k)}
        embeddings = [name for name in shapes if _EMBEDDING.fullmatch(name)]
        is_tied = self._config.get("tie_word_embeddings", _HEAD not in shapes)
        if is_tied and embeddings:
            return _Naming(shapes | {_HEAD: shapes[embeddings[0]]}, {_HEAD: embeddings[0]}, True)
        return _Naming(shapes, {}, True)

    def _live_naming(self) -> _Naming | None:
        """Only transformers' own classes are built, and on the meta device."""
        with suppress(Exception):  # it is not installed, or does not know this model
            import torch
            import transformers

            config = transformers.AutoConfig.for_model(**json.loads(self._read(_CONFIG)))
            with torch.device("meta"):
                if not config.architectures:
                    auto: Any = transformers.AutoModelForCausalLM
                    model = auto.from_config(config, trust_remote_code=False)
                elif issubclass(
                    cls := getattr(transformers, config.architectures[0]),
                    transformers.PreTrainedModel,
                ):
                    model = cls(config)
            state, first = model.state_dict(keep_vars=True), dict[int, str]()
            owners = {name: first.setdefault(id(value), name) for name, value in state.items()}
            tied_to = {name: owner for name, owner in owners.items() if name != owner}
            return _Naming({name: tuple(v.shape) for name, v in state.items()}, tied_to, False)
        return None

    def _with_ties(self, fit: _Fit, reader: Reader, rank: int | None) -> dict[str, str]:
        """A tied weight is stored once, unless training has made its names differ."""
        found, tied_to = dict(fit.keys), fit.naming.tied_to
        for name, owner in tied_to.items():
            if name in found and owner not in found:
                found[owner] = found.pop(name)
        pairs = [(found[name], found[owner]) for name, owner in tied_to.items() if name in found]
        units = [Unit([reader.source(key, rank=rank) for key in pair], pair) for pair in pairs]
        total = sum(unit.nbytes for unit in units)
        with scan(_are_equal, units, "Comparing tied weights", total) as answers:
            apart = [unit.detail for unit, equal in answers if not answered(equal)]
        if not apart:
            return {name: key for name, key in found.items() if name not in tied_to}
        difference = f"The base ties {some(apart[0])}, but their values differ."
        if len(pairs) < len(tied_to):
            raise UsageError(f"{difference} Give a base whose configuration does not tie them.")
        self._config["tie_word_embeddings"] = False
        _set_everywhere(self._config, ("tie_word_embeddings",), False)
        message = f"{difference} Both were kept, and the configuration no longer ties them."
        fix = "If they were meant to stay tied, look at how the training job builds the model."
        self.findings.append(CODES.finding("weights-untied", message, fix, apart[0][0]))
        return found

    def _refusal(self, fit: _Fit | None, reader: Reader) -> UsageError:
        if fit is None:
            return UsageError(
                f"{self._store.quoted()} has no weights that can be read, and no installed "
                f"transformers knows the model in its {_CONFIG}. One of them has to say which "
                "weights the model needs."
            )
        reshaped = [
            f"{quoted(name)} is {shape_text(reader.index.tensors[fit.keys[name]].shape)}, and not "
            f"{shape_text(fit.naming.shapes[name])}"
            for name in fit.reshaped[:_LISTED]
        ]
        faults = (
            (fit.missing, "missing", some(fit.missing, _LISTED)),
            (fit.reshaped, "of another shape", "; ".join(reshaped)),
            (fit.surplus, "with no place in it", some(fit.surplus, _LISTED)),
        )
        told = [f"{counted(len(of), 'weight')} {how}: {text}." for of, how, text in faults if of]
        adapters = any("lora_" in key for key in reader.index.tensors)
        cure = (
            "The checkpoint holds LoRA adapters: merge them into the weights first."
            if adapters
            else "Give the base that it was trained from, or cure the keys with `rename`, "
            "`exclude` or an edit of state_dict(lazy=True)."
        )
        return UsageError(
            f"The checkpoint does not fit the model in {self._store.quoted()}, so nothing was "
            f"written. {' '.join(told)} {cure}"
        )


def _fit(
    naming: _Naming, plain: Mapping[str, str], reader: Reader, roles: Mapping[str, str]
) -> _Fit:
    """`plain` has the keys by their new names, without wrappers."""
    wanted = {".".join(unwrapped(name)): name for name in naming.shapes}
    root = _root(wanted, plain, roles)
    inside = {name.removeprefix(root): key for name, key in plain.items() if name.startswith(root)}
    keys = {name: inside[short] for short, name in wanted.items() if short in inside}
    # Some bases store the trunk without its own name, and the head lies beside that.
    beside = root[: root.rfind(".", 0, -1) + 1] + _HEAD
    if _HEAD in naming.shapes and _HEAD not in keys and beside in plain:
        keys[_HEAD] = plain[beside]
    present = {naming.tied_to.get(name, name) for name in keys}
    missing = [name for name in naming.shapes if name not in present and name not in naming.tied_to]
    shapes = {name: reader.index.tensors[key].shape for name, key in keys.items()}
    reshaped = [name for name, shape in shapes.items() if shape != naming.shapes[name]]
    # Without another layer, a part of one, a bias, a scale or an adapter, it is another model.
    others = [name for name in inside if name not in wanted and not _COMPUTED.fullmatch(name)]
    modules = {name.rpartition(".")[0] for name in wanted} - {""}
    stacks = {_LAYER.sub("#", name) for name in wanted}
    surplus = [
        inside[name]
        for name in others
        if _LAYER.sub("#", name) in stacks or name.rpartition(".")[0] in modules or "lora_" in name
    ]
    return _Fit(naming, keys, missing, reshaped, surplus)


def _root(wanted: Mapping[str, str], plain: Mapping[str, str], roles: Mapping[str, str]) -> str:
    """The prefix under which most of the model is. A model comes before its moving average."""
    found: dict[str, list[str]] = {}
    for name, key in plain.items():
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            if name[start:] in wanted:
                found.setdefault(name[:start], []).append(key)
    most = max(map(len, found.values()), default=0)
    likely = [root for root, keys in found.items() if 2 * len(keys) > most]
    likely = [root for root in likely if roles[found[root][0]] == "model"] or likely
    if len(likely) > 1:
        raise UsageError(
            f"The checkpoint holds the model more than once, under {some(likely)}. Choose one with "
            f"`keys`, as in keys={quoted(likely[0] + '*')}."
        )
    return likely[0] if likely else ""


def _are_equal(unit: Unit[Source, Any], reading: Reading) -> bool:
    first, second = unit.inputs
    return first.dtype == second.dtype and all(
        np.array_equal(first.read(box, reading), second.read(box, reading))
        for box in row_major_slabs(unit.inputs)
    )


def _set_everywhere(config: dict[str, Any], fields: tuple[str, ...], value: object) -> None:
    """Also in the configurations of a model's parts, which come before its own."""
    for name, part in config.items():
        if name in fields:
            config[name] = value
        elif isinstance(part, dict) and name != "quantization_config":
            _set_everywhere(part, fields, value)
