"""LoRA adapters that the target would not read, and the lines that merge them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from math import isfinite
from typing import Any

from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.keys.matching import Matches
from dcp_inspect.keys.optimizer_keys import is_of_optimizer
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.repair.script import Edit, Statement
from dcp_inspect.wording import quoted, some

_ADAPTER = re.compile(
    r"(?P<module>.*?)(?:^|\.)lora_(?:embedding_)?(?:A|B|a|b|down|up|magnitude_vector)\b(?P<rest>.*)"
)
_NAME_OF_ADAPTER = re.compile(r"(\.\w+)??(\.weight|\.bias)?")  # and no slot of an optimizer
_BASES = ("base_layer.weight", "weight", "linear.weight")
_CONFIG = "adapter_config.json"


def rename_candidates(load: Load) -> Iterable[str]:
    """Of a PEFT save, a plain model takes neither adapters nor what a trained copy replaced."""
    if any("lora_" in key for key in load.wanted) or not any("lora_" in k for k in load.unread):
        return load.source
    return (k for k in load.source if not _ADAPTER.match(k) and ".original_module." not in k)


def adapter_edits(load: Load, destinations: Mapping[str, str], matches: Matches) -> Iterator[Edit]:
    """For each adapted module whose own weight is loaded, may be wanted, or is not saved."""
    placed = set(destinations).union(*matches.ties.values())
    modules = _by_module(load, (key for key in load.unread if key not in placed))
    if not modules:
        return
    config = _config(load)
    is_anything_unfilled = not set(destinations.values()).issuperset(load.missing)
    for module, adapters in modules.items():
        base = next((module + name for name in _BASES if module + name in load.source), None)
        if base and (base in destinations or is_anything_unfilled):
            key = destinations.get(base, base)
            yield _merge(load, base, key, sorted(adapters), base in matches.rename, config)
        elif not base and not destinations and load.missing and not is_of_optimizer(module):
            reason = (
                f"The checkpoint holds LoRA adapters such as {some(adapters, 2)}, and no weights."
            )
            advice = "Load the base model, apply the adapters with PEFT, and merge_and_unload()."
            yield Edit("lora-unmerged", load.missing[:1], adapters, reason, advice)
            return


def _by_module(load: Load, keys: Iterable[str]) -> dict[str, list[str]]:
    """The adapters among the keys, by their module's prefix."""
    modules = defaultdict(list)
    for key in keys:
        found = "lora_" in key and _ADAPTER.fullmatch(key)
        if found and load.shape(key) and _NAME_OF_ADAPTER.fullmatch(found["rest"]):
            modules[found["module"] and f"{found['module']}."].append(key)
    return modules


def _config(load: Load) -> dict[str, Any]:
    with suppress(DamageError, UnsupportedError):
        if _CONFIG in load.index.listing:
            return found if isinstance(found := load.reader.side_file(_CONFIG, False), dict) else {}
    return {}


def _merge(
    load: Load, base: str, key: str, adapters: list[str], renamed: bool, config: dict[str, Any]
) -> Edit:
    reason = (
        f"{quoted(base)} has LoRA adapters that are not merged into it: {some(adapters, 2)}. "
        f"Nothing reads them, so {quoted(key)} would lack the fine-tune."
    )
    used = [*adapters, base] if renamed else [*adapters]
    product = _product(load, base, adapters, config)
    if product is None:
        advice = "Load it into the model with its adapters, merge them there, and save that."
        return Edit("lora-unmerged", [key], used, reason, advice)
    names = [load.source[name] for name in (base, *adapters)]
    names.append(key if renamed else names[0])
    alpha = config.get("lora_alpha")
    if (saved := base.removesuffix("weight").removesuffix("base_layer.") + "alpha") in load.source:
        names.append(load.source[saved])
        used.append(saved)
        alpha, advice = "float(state.pop({4}))", "They merge the adapters with their saved alpha."
    elif isinstance(alpha, int | float) and isfinite(alpha):
        advice = f"They merge the adapters with the alpha of {_CONFIG}."
    else:
        alpha = "lora_alpha"
        advice = (
            "First set `lora_alpha` as in the fine-tune (times √rank for rsLoRA): it is not saved."
        )
    code = (
        "base, down, up = state.pop({0}), state.pop({1}).float(), state.pop({2}).float()\n"
        f"state[{{3}}] = (base + {alpha} / {product}).to(base.dtype)"
    )
    return Edit("lora-unmerged", [key], used, reason, advice, Statement(code, names))


def _product(load: Load, base: str, adapters: list[str], config: dict[str, Any]) -> str | None:
    """The code that follows "alpha /", if this is one ordinary pair on an unquantized weight."""
    weight = load.tensor(base)
    down, up = (load.shape(key) or () for key in (adapters[0], adapters[-1]))
    if not (weight and len(adapters) == len(down) == len(up) == 2 and down[0] == up[1]):
        return None
    shapes = {"(up @ down)": (up[0], down[1]), "(up @ down).T": (down[1], up[0])}
    fitting = [code for code, shape in shapes.items() if shape == weight.shape]
    is_plain = weight.dtype in ("float16", "bfloat16", "float32", "float64")
    if not fitting or not is_plain or config.get("alpha_pattern") or config.get("use_dora"):
        return None
    # Both fit a square.
    transposed = "lora_embedding" in adapters[0] or config.get("fan_in_fan_out")
    rank = f"{down[0]} ** 0.5" if config.get("use_rslora") else down[0]
    return f"{rank} * {fitting[-1 if transposed else 0]}"
