"""Rehearse how loaded parameter groups reach an optimizer's. `optimizers/groups.py` calls this.

torch's own `set_optimizer_state_dict` runs on a stand-in with the same groups. Each loaded group
and each parameter's state carries a mark, which shows where it ends up.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict


class Arrival(NamedTuple):
    """What one of the optimizer's groups ends up with."""

    options_of: str | None  # the number of a loaded group
    lost_state: list[Any]  # parameters whose state was loaded, but did not reach them


class StandInOptimizer:
    """Its methods raise what torch raises."""

    def __init__(
        self,
        groups: Sequence[Sequence[Any]],
        trainable: Collection[str],
        twins: Mapping[str, Sequence[str]],
    ) -> None:
        """`groups` list numbers or names. `twins` has a tied parameter's other names."""
        self._groups = groups
        self._aliases: dict[Any, str] = {}
        self._model = torch.nn.Module()
        self._parameters: dict[Any, torch.nn.Parameter] = {}
        for group in groups:
            for label in group:
                values = torch.empty(0, device="cpu")
                self._parameters[label] = torch.nn.Parameter(values, str(label) in trainable)
                self._model.register_parameter(self._alias(label), self._parameters[label])
        for label, parameter in self._parameters.items():
            for twin in twins.get(label, ()):  # torch treats a tied parameter in its own way
                if twin not in self._aliases:
                    self._model.add_module(self._alias(twin), torch.nn.ParameterList([parameter]))
                    self._aliases[twin] += ".0"
        live_groups = [{"params": [self._parameters[label] for label in group]} for group in groups]
        self._optimizer = torch.optim.Optimizer(live_groups, {"mark": None})
        for parameter in self._parameters.values():
            self._optimizer.state[parameter] = {}  # or torch would take a step

    def _alias(self, label: Any) -> str:
        """A parameter's name may not have dots."""
        return self._aliases.setdefault(label, f"p{len(self._aliases)}")

    def load_flattened(self) -> None:
        """As flatten_optimizer_state_dict saves the groups, with each parameter's options."""
        state: Any = {f"param_groups.{self._alias(name)}.mark": None for name in self._parameters}
        set_optimizer_state_dict(self._model, self._optimizer, state)

    def load(self, loaded: Mapping[str, list[Any]], with_state: Collection[str]) -> list[Arrival]:
        """`loaded` has each loaded group's parameters. `with_state` are those that have state."""
        is_numbered = all(type(label) is int for label in self._parameters)
        groups = []
        for number, labels in loaded.items():
            listed = list(labels) if is_numbered else [self._alias(label) for label in labels]
            groups.append({"params": listed, "mark": number})
        state: dict[int | str, Any] = {}
        for name in with_state:
            if not is_numbered:
                state[self._alias(name)] = {"mark": True}
            elif name.isdecimal():
                state[int(name)] = {"mark": True}
        # With numbered state, this goes straight to load_state_dict.
        state_dict: Any = {"state": state, "param_groups": groups}
        set_optimizer_state_dict(self._model, self._optimizer, state_dict)

        arrivals = []
        for members, group in zip(self._groups, self._optimizer.param_groups, strict=True):
            expected = [label for label in members if str(label) in with_state]
            lost = [label for label in expected if not self._has_state(label)]
            arrivals.append(Arrival(group.get("mark"), lost))
        return arrivals

    def _has_state(self, label: Any) -> bool:
        return bool(self._optimizer.state.get(self._parameters[label]))
