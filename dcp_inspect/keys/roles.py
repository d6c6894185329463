"""Tell model, optimizer and other tensors apart. DCP stores no such thing, so this reads names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, Protocol

from dcp_inspect.wording import counted

ROLES = ("model", "optimizer", "other")

_OPTIMIZER_STATE = re.compile(
    r"(^|[./])(param_groups|exp_avg|exp_avg_sq|max_exp_avg_sq|exp_inf|momentum_buffer|square_avg"
    r"|momentum[12]|fp32_from_fp16_params|fp32_param)($|[./])"
)
_OPTIMIZER_PART = re.compile(r"(.*_)?(optim|optimi[sz]ers?|opt_state)(_.*|[0-9]+)?", re.IGNORECASE)
_MODEL_PART = re.compile(r"(.*_)?(model|module|net|network)(_.*|[0-9]+)?|state_dict", re.IGNORECASE)
_OTHER_PART = re.compile(
    r"(.*_)?(rng|random|ema|schedulers?|scaler|data_?loaders?|loader|sampler|train_state|trainer"
    r"|progress|metrics?|callbacks|loops|extra_state|rerun_state|client_state)(_.*|[0-9]+)?",
    re.IGNORECASE,
)
_PARAMETER = re.compile(r"(^|[._])(weight|bias)[0-9]*($|_)")


class KeyedTensors(Protocol):
    """The keys of a checkpoint or of a state dict, and a `.shape` for those that are tensors."""

    @property
    def keys(self) -> Sequence[str]: ...
    @property
    def tensors(self) -> Mapping[str, Any]: ...


def tensor_roles(index: KeyedTensors) -> dict[str, str]:
    """One of `ROLES` for each tensor."""
    # Whatever has `param_groups` is an optimizer, whatever it is called.
    owners = {key.partition("param_groups")[0] for key in index.keys if "param_groups" in key}
    states = tuple(f"{owner}state." for owner in owners)
    named = {key: _named_role(key, states) for key in index.tensors}
    rest = [key for key, role in named.items() if role is None]
    # Weights saved with no "model." prefix bring their buffers along.
    weights = {key for key in rest if _PARAMETER.search(key)}
    has_model_prefix = "model" in named.values()
    roots = {key.partition(".")[0] for key in weights}
    for key in rest:
        beside_weights = key.partition(".")[0] in roots
        bare_model = bool(weights) and not has_model_prefix and index.tensors[key].shape != ()
        named[key] = "model" if beside_weights or bare_model else "other"
    return {key: role or "other" for key, role in named.items()}


def share_by_role(index: KeyedTensors, keys: Iterable[str], among: Container[str]) -> str:
    """'26 of 27 model tensors, 2 of 81 optimizer tensors'. Objects do not count."""
    roles = tensor_roles(index)
    counts = Counter((roles[key], key in among) for key in keys if key in roles)
    totals = {role: counts[role, True] + counts[role, False] for role in ROLES}
    return ", ".join(
        f"{counts[role, True]:,} of {counted(total, f'{role} tensor')}"
        for role, total in totals.items()
        if total
    )


def role_of_name(name: str) -> str | None:
    """Of a file or folder, such as `optim_step_100.pt`."""
    return _named_role(name.replace("-", "_"), ())


def _named_role(key: str, optimizer_states: tuple[str, ...]) -> str | None:
    if key.startswith(optimizer_states) or _OPTIMIZER_STATE.search(key):
        return "optimizer"
    # The outermost telling name wins: "optimizer.state.model.w" is optimizer state.
    for part in re.split(r"[./]", key, maxsplit=3)[:3]:
        if len(part) > 100:
            break
        if _OTHER_PART.fullmatch(part) and not _PARAMETER.search(part):
            return "other"
        if _OPTIMIZER_PART.fullmatch(part):
            return "optimizer"
        if _MODEL_PART.fullmatch(part):
            return "model"
    return None
