"""Finds a model's weights among a checkpoint's keys, and says how they fail to fit."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dcp_inspect import mention
from dcp_inspect.errors import UsageError
from dcp_inspect.export.hugging_face.namings import COMPUTED, HEAD, Naming
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.keys.selecting import without_wrappers
from dcp_inspect.wording import counted, printable, quoted, shape_text, some

_LAYER = re.compile(r"(?<![^.])\d+(\..*|$)")  # a layer's number, and what follows it
_QUANTIZED_DTYPES = ("float8", "float4", "int8", "uint8")
_LISTED = 40


@dataclass(frozen=True)
class Fit:
    naming: Naming
    keys: dict[str, str]
    """The checkpoint's key for each of the model's names that it has."""
    missing: list[str]
    reshaped: list[str]
    requantized: list[str]
    """Names that are quantized in the checkpoint and plain in the base, or the reverse."""
    surplus: list[str]
    """Keys without which it would be another model, but for which the base has no place."""
    left_out: list[str]
    """All of the keys of weights for which it has no place, such as another task's head."""

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.reshaped) + len(self.requantized) + len(self.surplus)


class Candidates:
    """The tensors of a checkpoint that could be a model's. `names` has their new names by key."""

    def __init__(self, index: Index, names: Mapping[str, str]) -> None:
        self._tensors = index.tensors
        self._roles = tensor_roles(index)
        self.keys: dict[str, str] = {}
        """By new name, without wrappers such as `_orig_mod`."""
        for key, name in names.items():
            if self._roles.get(key, "optimizer") != "optimizer":
                self.keys[without_wrappers(name)] = key

    def fit(self, naming: Naming) -> Fit:
        wanted = {without_wrappers(name): name for name in naming.weights}
        root = self._root(wanted)
        keys, unplaced = self._placed(naming, wanted, root)
        present = {naming.tied_to.get(name, name) for name in keys}
        optional = {*naming.tied_to, *naming.never_saved}
        missing = [name for name in naming.weights if name not in present and name not in optional]
        reshaped, requantized = [], []
        for name, key in keys.items():
            found, expected = self._tensors[key], naming.weights[name]
            if found.shape != expected.shape:
                reshaped.append(name)
            elif _quantization(found.dtype) != _quantization(expected.dtype):
                requantized.append(name)
        used = set(keys.values())
        left_out = [
            key
            for key in self.keys.values()
            if key not in used and self._roles[key] == "model" and not COMPUTED.fullmatch(key)
        ]
        surplus = _surplus(unplaced, wanted)
        return Fit(naming, keys, missing, reshaped, requantized, surplus, left_out)

    def resized(self, fit: Fit) -> tuple[int, int] | None:
        """The old and the new size, if all that keeps it from fitting is one changed size."""
        if not fit.reshaped or fit.faults > len(fit.reshaped):
            return None
        changes = set()
        for name in fit.reshaped:
            old, new = fit.naming.weights[name].shape, self._tensors[fit.keys[name]].shape
            if len(old) != len(new):
                return None
            changes |= {sizes for sizes in zip(old, new, strict=True) if sizes[0] != sizes[1]}
        return changes.pop() if len(changes) == 1 else None

    def faults_text(self, fit: Fit) -> str:
        shapes, dtypes = [], []
        for name in fit.reshaped[:_LISTED]:
            found, expected = self._tensors[fit.keys[name]].shape, fit.naming.weights[name].shape
            shapes.append(f"{quoted(name)} is {shape_text(found)}, and not {shape_text(expected)}")
        for name in fit.requantized[:_LISTED]:
            dtype = self._tensors[fit.keys[name]].dtype
            dtypes.append(f"{quoted(name)} is {dtype}, and not {fit.naming.weights[name].dtype}")
        kinds = (
            (fit.missing, "missing", some(fit.missing, _LISTED)),
            (fit.reshaped, "of another shape", "; ".join(shapes)),
            (fit.requantized, "not quantized as in the base", "; ".join(dtypes)),
            (fit.surplus, "with no place in it", some(fit.surplus, _LISTED)),
        )
        sentences = []
        for names, fault, listed in kinds:
            if names:
                sentences.append(f"{counted(len(names), 'weight')} {fault}: {listed}.")
        return " ".join(sentences)

    def _placed(
        self, naming: Naming, wanted: Mapping[str, str], root: str
    ) -> tuple[dict[str, str], dict[str, str]]:
        """The keys under `root` that have a place in the model, and the others, both by name."""
        keys, others = {}, {}
        for path, key in self.keys.items():
            if not path.startswith(root):
                continue
            name = path.removeprefix(root)
            if name in wanted:
                keys[wanted[name]] = key
            elif not COMPUTED.fullmatch(name):
                others[name] = key
        unplaced = {}
        for name, key in others.items():
            respelled = naming.respelled(name)
            if respelled in naming.weights and respelled not in keys:
                keys[respelled] = key
            else:
                unplaced[name] = key
        # Some bases store the trunk without its own name, and the head lies beside that.
        beside = root[: root.rfind(".", 0, -1) + 1] + HEAD
        if HEAD in naming.weights and HEAD not in keys and beside in self.keys:
            keys[HEAD] = self.keys[beside]
        return keys, unplaced

    def _root(self, wanted: Collection[str]) -> str:
        """The prefix under which most of the model is. A model comes before its moving average."""
        found: dict[str, list[str]] = {}
        for path, key in self.keys.items():
            starts = [0, *(dot.end() for dot in re.finditer(r"\.", path))]
            for start in starts:
                if path[start:] in wanted:
                    found.setdefault(path[:start], []).append(key)
        most = max(map(len, found.values()), default=0)
        likely = [root for root, keys in found.items() if 2 * len(keys) > most]
        likely = [root for root in likely if self._roles[found[root][0]] == "model"] or likely
        if len(likely) > 1:
            raise UsageError(
                f"The checkpoint holds the model more than once, under {some(likely)}. Choose one "
                f"of them, as in {mention.option('keys', printable(likely[0], 300) + '*')}."
            )
        return likely[0] if likely else ""


def _surplus(unplaced: Mapping[str, str], wanted: Collection[str]) -> list[str]:
    """The keys of a further layer, of a part of one, or of a bias, a scale or an adapter."""
    modules = {name.rpartition(".")[0] for name in wanted} - {""}
    stacks = {_LAYER.sub("#", name) for name in wanted}
    surplus = []
    for name, key in unplaced.items():
        is_in_layer = _LAYER.sub("#", name) in stacks
        is_in_module = name.rpartition(".")[0] in modules
        if is_in_layer or is_in_module or "lora_" in name:
            surplus.append(key)
    return surplus


def _quantization(dtype: str) -> str | None:
    return dtype if dtype.startswith(_QUANTIZED_DTYPES) else None
