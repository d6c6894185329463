"""Saved values that would be right for the target after an edit, and the fix that makes it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from typing import Any

from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.findings import Finding
from dcp_inspect.keys.matching import Matches, Shape
from dcp_inspect.keys.scales import is_plain_factor, scales
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.joins import find_joins
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.rename import ADAPTER, find_rename
from dcp_inspect.preflight.script import Edit, Statement, script
from dcp_inspect.preflight.tensors import EMBEDDING, HEAD, shape_edits
from dcp_inspect.wording import printable, quoted, some

_CONFIG = "adapter_config.json"
_USUAL_BLOCK = 128


@dataclass(frozen=True)
class Repair:
    """What would make a load right: edits, and then the rename of the keys that they leave."""

    edits: Sequence[Edit]
    matches: Matches
    lines: str  # empty if no edit is certain enough to be written out

    @cached_property
    def by_key(self) -> dict[str, Edit]:
        return {key: edit for edit in self.edits for key in edit.made}

    @cached_property
    def regroups(self) -> bool:
        return _regroups(self.edits)

    @cached_property
    def fix(self) -> str:
        """One text for all findings, so that following any of them cures them all."""
        notes = dict.fromkeys(edit.advice for edit in self.edits if edit.statement and edit.advice)
        start = "Run these lines, with `dest` a new folder, and load that."
        return f"{' '.join([start, *notes])}\n{self.lines}"

    def fix_for(self, edit: Edit) -> str:
        return self.fix if edit.statement else edit.advice

    def findings(self) -> Iterator[Finding]:
        for edit in self.edits:
            yield CODES.finding(edit.code, edit.reason, self.fix_for(edit), edit.made[0])


def find_repair(load: Load) -> Repair:
    matches = find_rename(load)
    if joins := find_joins(load, matches.rename):
        # What is left beside them may pair only now.
        matches = find_rename(load, {key for edit in joins for key in (*edit.made, *edit.used)})
    # Where each saved key's values would go.
    goes = {key: key for key in load.matched} | matches.rename
    goes |= {key: edit.made[0] for edit in joins for key in edit.used}
    merges = list(_adapters(load, goes, matches))
    # A rename that loads the base weight alone would discard the fine-tune.
    matches = matches.without({key for edit in merges for key in edit.used})
    edits = [*_scaled(load, goes), *_unscaled(load, goes), *merges, *joins]
    edits += shape_edits(load, matches.misfits)
    edits += (heads := list(_tied_heads(load, goes, {k for edit in edits for k in edit.made})))
    matches = matches.without({key for edit in heads for key in edit.made})
    statements = [edit.statement for edit in edits if edit.statement]
    statements += _parameter_lists(load, matches) if _regroups(edits) else ()
    renames = bool(statements) and bool(
        matches.rename or any(map(str.__ne__, load.source, load.source.values()))
    )
    return Repair(edits, matches, script(statements, renames) if statements else "")


def _regroups(edits: Sequence[Edit]) -> bool:
    return any(e.statement and e.code in ("weights-fused", "weights-stacked") for e in edits)


def _parameter_lists(load: Load, matches: Matches) -> Iterator[Statement]:
    """An optimizer's groups must list the parameters under their new names."""
    source = load.after(matches.rename).source
    lists = (
        (source.get(f"{prefix}param_groups.{number}.params"), group.get("params", []))
        for prefix, groups in load.target.groups.items()
        for number, group in groups.items()
    )
    for count, (key, names) in enumerate(lists):
        if key and load.objects.get(key) != names and all(type(name) is str for name in names):
            yield Statement(f"group_{count} = state[{{0}}] = []", [key])
            yield from (Statement(f"group_{count}.append({{0}})", [name]) for name in names)


def _scaled(load: Load, goes: Mapping[str, str]) -> Iterator[Edit]:
    found = scales(load.index.tensors)
    names = {saved: key for key, saved in load.source.items()} if found else {}
    for weight, scale in found.items():
        if names[weight] not in goes or names[scale] in goes:
            continue
        stored, factors = load.index.tensors[weight], load.index.tensors[scale]
        key = goes[names[weight]]
        reason = (
            f"{quoted(weight)} is quantized to {printable(stored.dtype)}, and needs its scale "
            f"{quoted(scale)}, which nothing reads. {quoted(key)} would get the unscaled numbers."
        )
        blocks = _blocks(stored.shape, factors.shape)
        is_factor = is_plain_factor(scale, names) and not factors.dtype.startswith(("int", "uint"))
        if blocks is None or not is_factor:
            advice = "Dequantize it with the library that wrote it, or give the target the scale."
            yield Edit("scale-needed", [key], [names[scale]], reason, advice)
            continue
        spread = "scale = state.pop({1}).float()"
        if blocks and len(factors.shape) != len(stored.shape):
            spread += f".reshape({factors.shape + (1,) * (len(blocks) - len(factors.shape))})"
        for dim, block in enumerate(blocks):
            if 1 < block < stored.shape[dim]:
                spread += f".repeat_interleave({block}, {dim})[{':, ' * dim}:{stored.shape[dim]}]"
        cast = (
            f".to(torch.{dtype})"
            if (dtype := load.wanted[key].dtype) in ("bfloat16", "float16")
            else ""
        )
        advice = "They dequantize by multiplying with the scale."
        fits = stored.shape[1:] and [min(n, _USUAL_BLOCK) for n in stored.shape] == blocks
        if fits and scale.endswith(".weight_scale_inv") and _has_hugging_face_index(load):
            advice += " dcp.QuantizedHuggingFaceStorageReader(path) does that while it loads."
        code = f"{spread}\nstate[{{0}}] = (state[{{0}}].float() * scale){cast}"
        yield Edit(
            "scale-needed", [key], [names[scale]], reason, advice, Statement(code, [weight, scale])
        )


def _unscaled(load: Load, goes: Mapping[str, str]) -> Iterator[Edit]:
    """The other way round: only the target is quantized."""
    tensors = {key: entry for key, entry in load.wanted.items() if entry.dtype and load.missing}
    found = scales(tensors)
    filled = set(goes.values()) if found else set()
    for weight, scale in found.items():
        if weight in filled and scale not in filled:
            reason = (
                f"The target's {quoted(weight)} is quantized, and the checkpoint has no "
                f"{quoted(scale)} for it. torch would cast the saved values without scaling them."
            )
            advice = "Load into the model before it is quantized, and quantize it afterwards."
            yield Edit("scale-needed", [scale], [], reason, advice)


def _has_hugging_face_index(load: Load) -> bool:
    return load.index.metadata_files == ("model.safetensors.index.json",)


def _blocks(weight: Shape, scale: Shape) -> list[int] | None:
    """How many elements share a scale, along each dimension. Empty for a single number."""
    if scale in ((), (1,)):
        return []
    if len(scale) > len(weight) or not all(scale):
        return None
    blocks = []
    for size, count in zip(weight, scale + (1,) * len(weight), strict=False):
        even = [size // count] if size % count == 0 else []
        sizes = [*even, _USUAL_BLOCK] if count == 1 else [_USUAL_BLOCK, *even]
        sizes += [2**bits for bits in range(size.bit_length())]
        if not (fitting := [block for block in sizes if block and -(-size // block) == count]):
            return None
        blocks.append(fitting[0])
    return blocks


def _adapters(load: Load, goes: Mapping[str, str], matches: Matches) -> Iterator[Edit]:
    """LoRA adapters that nothing reads, on a module whose own weight is loaded or is not saved."""
    tied = {key for keys in matches.ties.values() for key in keys}
    modules: dict[str, list[str]] = defaultdict(list)
    for key in load.unread:
        found = "lora_" in key and key not in goes and key not in tied and ADAPTER.fullmatch(key)
        # An adapter's name may follow, but no slot of an optimizer.
        if found and load.shape(key) and re.fullmatch(r"(\.\w+)??(\.weight|\.bias)?", found[3]):
            modules[found[1] + "." * bool(found[1])].append(key)
    config = _adapter_config(load) if modules else {}
    lacking = bool(modules) and not set(goes.values()).issuperset(load.missing)
    for module, keys in modules.items():
        bases = (module + name for name in ("base_layer.weight", "weight", "linear.weight"))
        base = next((key for key in bases if key in load.source), None)
        if base and base in goes:
            yield _merge(load, base, goes[base], sorted(keys), matches, config)
        elif base is None and not goes and load.missing and ".state." not in f".{module}":
            reason = f"The checkpoint holds LoRA adapters such as {some(keys, 2)}, and no weights."
            advice = "Load the base model, apply the adapters with PEFT, and merge_and_unload()."
            yield Edit("lora-unmerged", load.missing[:1], keys, reason, advice)
            return
        elif base and lacking:
            yield _merge(load, base, base, sorted(keys), matches, config)


def _adapter_config(load: Load) -> dict[str, Any]:
    with suppress(DamageError, UnsupportedError):
        if _CONFIG in load.index.listing:
            return found if isinstance(found := load.reader.side_file(_CONFIG, False), dict) else {}
    return {}


def _merge(
    load: Load, base: str, key: str, adapters: list[str], matches: Matches, config: dict[str, Any]
) -> Edit:
    reason = (
        f"{quoted(base)} has LoRA adapters that are not merged into it: {some(adapters, 2)}. "
        f"Nothing reads them, so {quoted(key)} would lack the fine-tune."
    )
    renamed = base in matches.rename
    used = [*adapters, *[base] * renamed]
    weight, down, up = (load.shape(name) or () for name in (base, adapters[0], adapters[-1]))
    is_pair = len(adapters) == len(down) == len(up) == 2 and down[0] == up[1]
    flipped = "lora_embedding" in adapters[0] or bool(config.get("fan_in_fan_out"))
    fits = [
        f for f in (flipped, not flipped) if is_pair and weight == (up[0], down[1])[:: 1 - 2 * f]
    ]
    stored = load.tensor(base)
    is_plain = stored and stored.dtype in ("float16", "bfloat16", "float32", "float64")
    if not fits or not is_plain or config.get("alpha_pattern") or config.get("use_dora"):
        advice = "Load it into the model with its adapters, merge them there, and save that."
        return Edit("lora-unmerged", [key], used, reason, advice)
    names = [load.source[name] for name in (base, *adapters)]
    names.append(key if renamed else names[0])
    alpha, advice = (
        config.get("lora_alpha"),
        f"They merge the adapters with the alpha of {_CONFIG}.",
    )
    if (saved := base.removesuffix("weight").removesuffix("base_layer.") + "alpha") in load.source:
        names.append(load.source[saved])
        used.append(saved)
        alpha, advice = "float(state.pop({4}))", "They merge the adapters with their saved alpha."
    elif not (isinstance(alpha, int | float) and isfinite(alpha)):
        alpha = "lora_alpha"
        advice = (
            "First set `lora_alpha` as in the fine-tune (times √rank for rsLoRA): it is not saved."
        )
    rank = f"{down[0]} ** 0.5" if config.get("use_rslora") else down[0]
    code = (
        "base, down, up = state.pop({0}), state.pop({1}).float(), state.pop({2}).float()\n"
        f"state[{{3}}] = (base + {alpha} / {rank} * (up @ down){'.T' * fits[0]}).to(base.dtype)"
    )
    return Edit("lora-unmerged", [key], used, reason, advice, Statement(code, names))


def _tied_heads(load: Load, goes: Mapping[str, str], made: set[str]) -> Iterator[Edit]:
    """A model whose head is its embedding may save the two as one."""
    filled = {*goes.values(), *made}
    heads = [k for k in load.missing if k not in filled and k.endswith("weight") and HEAD.search(k)]
    for head in heads:
        wanted = load.wanted[head]
        embeddings = [
            saved
            for saved, key in goes.items()
            if EMBEDDING.search(saved)
            and saved.endswith("weight")
            and load.shape(saved) == wanted.shape
            and key not in made
        ]
        spare = any(load.shape(key) == wanted.shape and key not in goes for key in load.unread)
        if len(embeddings) == 1 and not spare and head not in load.target.tied_to:
            reason = (
                f"The checkpoint has no {quoted(head)}, but {quoted(embeddings[0])} has its shape, "
                "as when a model that ties the two is saved. The target does not tie them."
            )
            statement = Statement("state[{0}] = state[{1}]", [head, load.source[embeddings[0]]])
            advice = (
                "They copy the embedding to the head, which is right if the saved model tied them."
            )
            yield Edit("weights-tied", [head], [], reason, advice, statement)
