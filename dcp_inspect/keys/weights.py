"""Find tensors that stand where weights should, for `check`, summaries and exports."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from dcp_inspect.keys.roles import KeyedTensors, tensor_roles

_FLAT_PARAMETER = re.compile(r"(?:^|\.)_?flat_param(?:_[0-9]+)?(?:$|\.)")
_WEIGHT = re.compile(r"(\w+_proj_)?weight(_[ih]h_l\w+)?")
# Beside one of these, `weight` is a leftover attribute of a quantized or reparametrized layer.
_OTHER_FORM_OF_WEIGHT = re.compile(r"qweight|W_q|weight_(packed|orig|v)|_?packed_\w+")
# Buffers that libraries leave empty until they are used, or for good.
_OFTEN_EMPTY = re.compile(
    r"(^|[._])(extra_state|(min|max)_vals?|scales?|zero_points?|g_idx|workspace|float_tensor|dummy"
    r"|empty|placeholder|cached?|running_(mean|var))($|[._])"
)


def flat_parameters(keys: Iterable[str]) -> list[str]:
    """The keys of FSDP1's LOCAL_STATE_DICT: each is all parameters of one unit, joined in a row."""
    return [key for key in keys if "flat_param" in key and _FLAT_PARAMETER.search(key)]


def ungathered_parameters(index: KeyedTensors, explained: Container[str] = ()) -> list[str]:
    """Parameters of shape [0], which ZeRO-3 and FSDP1 leave in a model between gathers.

    A layer that was pruned away keeps its other dimensions, as in [0, 768], and an unused buffer
    is not called `weight`. Neither counts, and nor do the keys that are `explained` already.
    """
    tensors = index.tensors
    empty = [key for key, tensor in tensors.items() if tensor.shape == (0,)]
    empty = [key for key in empty if key not in explained]
    if not empty:
        return []
    roles = tensor_roles(index)
    exempt = _modules_empty_on_purpose(tensors)
    suspects = []
    for key in empty:
        module, name = _split(key)
        if roles[key] == "optimizer" or module in exempt or _OFTEN_EMPTY.search(name):
            continue
        # Some layers without a bias keep an empty one.
        weight = tensors.get(key.removesuffix("bias") + "weight")
        if not name.endswith("bias") or weight is None or weight.shape == (0,):
            suspects.append(key)

    of_model = [key for key in suspects if roles[key] == "model"]
    model_size = sum(role == "model" for role in roles.values())
    is_mostly_empty = len(of_model) > 1 and 2 * len(of_model) > model_size
    weights = {key for key in suspects if _WEIGHT.fullmatch(_split(key)[1])}
    if not weights and not is_mostly_empty:
        return []
    # The gather was missed, so parameters of other names are without values too.
    modules = {_split(key)[0] for key in weights}
    return [key for key in suspects if roles[key] == "model" or _split(key)[0] in modules]


def _modules_empty_on_purpose(tensors: Mapping[str, Any]) -> set[str]:
    exempt, pruned = set(), set()
    for key, tensor in tensors.items():
        module, name = _split(key)
        is_empty = 0 in tensor.shape
        is_pruned = is_empty and len(tensor.shape) > 1
        has_no_channels = is_empty and name == "running_mean"  # no gather would fill a buffer
        holds_the_weight = not is_empty and _OTHER_FORM_OF_WEIGHT.fullmatch(name)
        if is_pruned or has_no_channels or holds_the_weight:
            exempt.add(module)
        if is_pruned:
            pruned.add(_split(module)[0])
    # A norm between two layers that were pruned to no width has none either.
    for key in tensors:
        module = _split(key)[0]
        if _split(module)[0] in pruned:
            exempt.add(module)
    return exempt


def _split(key: str) -> tuple[str, str]:
    module, _, name = key.rpartition(".")
    return module, name
