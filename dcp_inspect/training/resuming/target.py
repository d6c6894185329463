"""The user's `state` during a resume: what is loaded into, and how a rejected step is taken out.

Tensors are filled in place, as by `dcp.load`, since a second copy may not fit in memory. Objects
and calls of `load_state_dict` wait until all ranks have accepted the step.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from dcp_inspect.holdings.leaves import leaves
from dcp_inspect.holdings.statefuls import is_stateful
from dcp_inspect.holdings.torch_private import create_optimizer_state
from dcp_inspect.holdings.untouched import is_fresh, optimizers_untouched
from dcp_inspect.training.resuming.ranks import Ranks

KEPT_BYTES = 64 * 2**20
"""Up to this size, a rank's tensors are copied before a load, so that they can be put back."""

Path = Sequence[str | int]


class _Overwritten(NamedTuple):
    tensor: torch.Tensor
    old_values: torch.Tensor | None


class Target:
    """`values` is `state` with each Stateful replaced by its state dict, once `take` is done."""

    def __init__(self, state: MutableMapping[str, Any], is_excluded: Callable[[str], bool]) -> None:
        self.state, self.is_excluded = state, is_excluded
        self.values: dict[str, Any] = {}
        self.was_wiped = False
        self._is_taken = False
        self._overwritten: list[_Overwritten] = []
        self._optimizer_resets = ExitStack()

    def take(self, ranks: Ranks) -> None:
        """Ask the Statefuls for their state dicts, once for all the steps that are tried."""
        if self._is_taken:
            return
        self._is_taken = True
        self.values = dict(self.state)
        with optimizers_untouched(self.state) as resets:
            self._call_statefuls(ranks, self._take_state_dict)
            self._optimizer_resets = resets.pop_all()

    def _take_state_dict(self, key: str) -> None:
        stateful = self.state[key]
        if isinstance(stateful, Optimizer) and is_fresh(stateful):
            create_optimizer_state(stateful)  # or there would be nothing to load the moments into
        self.values[key] = stateful.state_dict()

    def values_for(self, saved_keys: Container[str]) -> dict[str, Any]:
        """`values`, less a bare optimizer's state for parameters that had none at the save."""
        values = dict(self.values)
        for key, value in self.values.items():
            if isinstance(self.state[key], Optimizer) and isinstance(value.get("state"), dict):
                kept = {}
                for parameter, slots in value["state"].items():
                    slot_leaves = leaves({f"{key}.state.{parameter}": slots})
                    if any(leaf.key in saved_keys for leaf in slot_leaves):
                        kept[parameter] = slots
                values[key] = {**value, "state": kept}
        return values

    def before_overwriting(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        """`tensors` are this rank's shards, with their keys."""
        all_fit = sum(tensor.nbytes for _, tensor in tensors) <= KEPT_BYTES
        for key, tensor in tensors:
            # The next step need not have an excluded key, and so may not overwrite it.
            is_kept = all_fit or self.is_excluded(key)
            old_values = tensor.detach().to("cpu", copy=True) if is_kept else None
            self._overwritten.append(_Overwritten(tensor, old_values))

    @torch.no_grad()
    def take_out_step(self) -> None:
        """Put the old values back. Where none were kept, NaN makes sure that nobody trains on."""
        for tensor, old_values in self._overwritten:
            if old_values is not None:
                tensor.copy_(old_values)
            else:
                tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
                self.was_wiped = True
        self._overwritten = []

    def give_up(self) -> None:
        """When no step will be accepted. Optimizers that were fresh are so again."""
        with self._optimizer_resets:
            self.take_out_step()

    def accept(
        self, ranks: Ranks, values: dict[str, Any], objects: Iterable[tuple[Path, Any]]
    ) -> None:
        """Finish the load into `values`, which `values_for` gave."""
        self._overwritten, self.was_wiped = [], False
        self._optimizer_resets.pop_all()

        def put_objects() -> None:
            for path, value in objects:
                _put(values, path, value)
            for key, value in values.items():
                if not is_stateful(self.state[key]):
                    self.state[key] = value

        def load_state_dict(key: str) -> None:
            self.state[key].load_state_dict(values[key])

        ranks.each(put_objects)
        self._call_statefuls(ranks, load_state_dict)

    def _call_statefuls(self, ranks: Ranks, call: Callable[[str], None]) -> None:
        def call_each() -> None:
            for key in sorted(self.state, key=str):  # as torch does, for their collectives' sake
                if is_stateful(self.state[key]):
                    call(key)

        ranks.each_with_collectives(call_each)


def _put(container: Any, path: Path, value: Any) -> None:
    for name in path[:-1]:
        container = container[_key_in(container, name)]
    container[_key_in(container, path[-1])] = value


def _key_in(container: Any, name: str | int) -> Any:
    """DCP turns keys into strings, such as an optimizer's numbers for its parameters."""
    if not isinstance(container, Mapping) or name in container:
        return name
    return next((key for key in container if str(key) == name), name)
