"""LoRA adapters that the target would not read, and the edits that merge them. For `search.py`."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.keys.matching import Matches
from dcp_inspect.keys.optimizer_keys import is_of_optimizer
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.repair.factors import Factor, read_factors
from dcp_inspect.preflight.repair.operations import Alpha, Edit, MergeAdapter, Step
from dcp_inspect.wording import printable, quoted, some

_ADAPTER = re.compile(
    r"(?P<module>.*?)(?:^|\.)lora_(?:embedding_)?(?:A|B|E|a|b|down|up|magnitude_vector)\b"
    r"(?P<rest>.*)"
)
_NAME_OF_ADAPTER = re.compile(r"(\.\w+)??(\.weight|\.bias)?")  # and no slot of an optimizer
_BASE_WEIGHTS = ("base_layer.weight", "weight", "linear.weight")
_CONFIG = "adapter_config.json"
# With any of these options, the update is not one alpha over the rank, times up, times down.
_OTHER_ARITHMETIC = ("alpha_pattern", "use_dora", "use_qalora", "alora_invocation_tokens")
_SWITCHES = ("use_rslora", "fan_in_fan_out")
_MERGE_ELSEWHERE = "Load it into the model with its adapters, merge them there, and save that."


@dataclass(frozen=True)
class _AdaptedWeight:
    """All keys but `destination` are the checkpoint's, as the planner sees them."""

    base: str
    adapters: list[str]  # sorted, so that the down projection comes first
    alpha: str | None  # some trainers save it beside the adapters
    destination: str
    is_renamed: bool


class _AlphaChoice(NamedTuple):
    alpha: float | Alpha
    advice: str


def rename_candidates(load: Load) -> Iterable[str]:
    """Of a PEFT save, a plain model takes neither adapters nor what a trained copy replaced."""
    wants_adapters = any("lora_" in key for key in load.wanted)
    if wants_adapters or not any("lora_" in key for key in load.unread):
        return load.source
    return [
        key for key in load.source if not _ADAPTER.match(key) and ".original_module." not in key
    ]


def adapter_edits(load: Load, destinations: Mapping[str, str], matches: Matches) -> Iterator[Edit]:
    """For each adapted module whose own weight is loaded, may be wanted, or is not saved."""
    placed = set(destinations).union(*matches.ties.values())
    modules = _adapters_by_module(load, [key for key in load.unread if key not in placed])
    if not modules:
        return
    is_anything_unfilled = not set(destinations.values()).issuperset(load.missing)
    weights = []
    for module, adapters in modules.items():
        bases = [module + name for name in _BASE_WEIGHTS if module + name in load.source]
        if not bases:
            if not destinations and load.missing and not is_of_optimizer(module):
                yield _only_adapters(load, adapters)
                return
        elif bases[0] in destinations or is_anything_unfilled:
            base = bases[0]
            alpha = f"{module}alpha" if f"{module}alpha" in load.source else None
            destination, is_renamed = destinations.get(base, base), base in matches.rename
            weights.append(_AdaptedWeight(base, sorted(adapters), alpha, destination, is_renamed))
    config, saved_alphas = _config(load), _saved_alphas(load, weights)
    for weight in weights:
        yield _merge(load, weight, config, saved_alphas)


def _adapters_by_module(load: Load, keys: Iterable[str]) -> dict[str, list[str]]:
    """The adapters among the keys, by their module's prefix."""
    modules = defaultdict(list)
    for key in keys:
        found = _ADAPTER.fullmatch(key) if "lora_" in key else None
        if found and load.shape(key) and _NAME_OF_ADAPTER.fullmatch(found["rest"]):
            prefix = f"{found['module']}." if found["module"] else ""
            modules[prefix].append(key)
    return modules


def _only_adapters(load: Load, adapters: list[str]) -> Edit:
    reason = f"The checkpoint holds LoRA adapters such as {some(adapters, 2)}, and no weights."
    advice = "Load the base model, apply the adapters with PEFT, and merge_and_unload()."
    return Edit("lora-unmerged", load.missing[:1], adapters, reason, advice)


def _config(load: Load) -> dict[str, Any]:
    """PEFT's settings, or none if they cannot be read."""
    if _CONFIG not in load.index.listing:
        return {}
    try:
        config = load.reader.side_file(_CONFIG, False)
    except (DamageError, UnsupportedError):
        return {}
    return config if isinstance(config, dict) else {}


def _saved_alphas(load: Load, weights: Iterable[_AdaptedWeight]) -> dict[str, Factor]:
    """By saved key, those that are a tensor of one number."""
    keys = []
    for weight in weights:
        tensor = load.tensor(weight.alpha) if weight.alpha else None
        if tensor and prod(tensor.shape) == 1:
            keys.append(tensor.key)
    return read_factors(load, keys)


def _merge(
    load: Load, weight: _AdaptedWeight, config: dict[str, Any], saved_alphas: Mapping[str, Factor]
) -> Edit:
    reason = (
        f"{quoted(weight.base)} has LoRA adapters that are not merged into it: "
        f"{some(weight.adapters, 2)}. Nothing reads them, so {quoted(weight.destination)} would "
        "lack the fine-tune."
    )
    made, used = [weight.destination], list(weight.adapters)
    if weight.is_renamed:
        used.append(weight.base)
    transposed = _is_transposed(load, weight, config)
    if transposed is None or not _is_ordinary_lora(config):
        return Edit("lora-unmerged", made, used, reason, _MERGE_ELSEWHERE)

    rank = (load.shape(weight.adapters[0]) or ())[0]
    keys = [load.source[key] for key in (weight.base, *weight.adapters)]
    keys.append(weight.destination if weight.is_renamed else keys[0])
    if weight.alpha:
        used.append(weight.alpha)
        choice = _saved_alpha(saved_alphas.get(load.source[weight.alpha]))
        if choice.alpha is Alpha.SAVED:
            keys.append(load.source[weight.alpha])
    else:
        choice = _configured_alpha(config, rank)
    # The user who is asked for alpha is also asked to allow for rsLoRA.
    rank_stabilized = bool(config.get("use_rslora")) and choice.alpha is not Alpha.ASKED
    step = Step(MergeAdapter(choice.alpha, rank, rank_stabilized, transposed), keys)
    return Edit("lora-unmerged", made, used, reason, choice.advice, step)


def _is_ordinary_lora(config: dict[str, Any]) -> bool:
    if config.get("peft_type") not in (None, "LORA"):
        return False
    if any(config.get(option) for option in _OTHER_ARITHMETIC):
        return False
    return all(config.get(switch) in (None, False, True) for switch in _SWITCHES)


def _is_transposed(load: Load, weight: _AdaptedWeight, config: dict[str, Any]) -> bool | None:
    """How the product fits. None unless this is one ordinary pair on an unquantized weight."""
    base = load.tensor(weight.base)
    if base is None or base.dtype not in ("float16", "bfloat16", "float32", "float64"):
        return None
    if len(weight.adapters) != 2:
        return None
    down, up = (load.shape(key) or () for key in weight.adapters)
    if len(down) != 2 or len(up) != 2 or down[0] != up[1] or down[0] == 0:
        return None
    fits = base.shape == (up[0], down[1])
    fits_transposed = base.shape == (down[1], up[0])
    if fits and fits_transposed:  # a square
        return "lora_embedding" in weight.adapters[0] or bool(config.get("fan_in_fan_out"))
    return fits_transposed if fits or fits_transposed else None


def _saved_alpha(factor: Factor | None) -> _AlphaChoice:
    if factor is None:
        return _ask_for_alpha("the saved alpha is no tensor of one number")
    if factor.fault or factor.has_negatives:
        return _ask_for_alpha(f"the saved alpha {factor.fault or 'is negative'}")
    return _AlphaChoice(Alpha.SAVED, "They merge the adapters with their saved alpha.")


def _configured_alpha(config: dict[str, Any], rank: int) -> _AlphaChoice:
    alpha: Any = config.get("lora_alpha")
    if alpha is None:
        return _ask_for_alpha("it is not saved")
    if type(alpha) not in (int, float) or not 0 < alpha <= sys.float_info.max:
        return _ask_for_alpha(
            f"{_CONFIG} has {printable(repr(alpha), 40)}, which no fine-tune can have used"
        )
    if config.get("r", rank) != rank and not config.get("rank_pattern"):
        return _ask_for_alpha(
            f"{_CONFIG} is for the rank {printable(repr(config['r']), 40)}, and not for these "
            "adapters"
        )
    return _AlphaChoice(alpha, f"They merge the adapters with the alpha of {_CONFIG}.")


def _ask_for_alpha(cause: str) -> _AlphaChoice:
    advice = f"First set `lora_alpha` as in the fine-tune (times √rank for rsLoRA): {cause}."
    return _AlphaChoice(Alpha.ASKED, advice)
