"""Look at a user's state without changing it, and without torch's noise.

The usual Stateful calls `get_state_dict`, which creates a fresh optimizer's state by taking a step
with zero gradients and a learning rate of zero. That keeps the parameters, but counts as a step.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dcp_inspect.holdings.statefuls import is_stateful, wrapped_by


@contextmanager
def optimizers_untouched(state: Mapping[Any, Any]) -> Iterator[ExitStack]:
    """Inside, call the Statefuls of `state`. Optimizers that were fresh are fresh again after.

    It gives the steps that make them so, for a caller that wants to put those off with `pop_all`.
    """
    with ExitStack() as undo:
        for stateful in filter(is_stateful, state.values()):
            for part in wrapped_by(stateful):
                if isinstance(part, Optimizer) and is_fresh(part):
                    undo.callback(_restorer(part))

        def note_first_step(optimizer: Optimizer, *_: object) -> None:
            if not optimizer.state:
                undo.callback(optimizer.state.clear)

        # This is for those that a Stateful reaches in another way, such as through a closure.
        with register_optimizer_step_pre_hook(note_first_step):
            yield undo


def is_fresh(optimizer: Optimizer) -> bool:
    # A container of optimizers may never have run Optimizer.__init__.
    return "param_groups" in vars(optimizer) and vars(optimizer).get("state") == {}


def _restorer(optimizer: Optimizer) -> Callable[[], None]:
    dicts: list[dict[Any, Any]] = [vars(optimizer), optimizer.state, *optimizer.param_groups]
    copies = [dict(original) for original in dicts]
    grads = [(p, p.grad) for group in optimizer.param_groups for p in group["params"]]

    def restore() -> None:
        for original, copy in zip(dicts, copies, strict=True):
            for added in original.keys() - copy.keys():
                del original[added]
            original.update(copy)
        for parameter, grad in grads:
            if parameter.grad is not grad:
                parameter.grad = grad

    return restore


def _is_news(record: logging.LogRecord) -> bool:
    # Every load of a rank-local checkpoint logs this, with a traceback.
    return not str(record.msg).startswith("Global metadata is not found")


@contextmanager
def without_routine_notices() -> Iterator[None]:
    """Two notices that torch repeats on every rank would bury a report."""
    loader = logging.getLogger()
    loader.addFilter(_is_news)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Please use DTensor")  # at each ShardedTensor
            yield
    finally:
        loader.removeFilter(_is_news)
