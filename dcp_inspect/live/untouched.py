"""Undo what a Stateful's `state_dict()` does to a fresh optimizer.

The usual wrapper calls `get_state_dict`, which creates the optimizer's state by taking a step with
zero gradients and a learning rate of zero. That keeps the parameters, but counts as a step.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch.optim import Optimizer


@contextmanager
def optimizers_untouched() -> Iterator[None]:
    # A wrapper can reach its optimizer in any way, and changes it before any hook would run.
    optimizers = [found for found in gc.get_objects() if issubclass(type(found), Optimizer)]
    with ExitStack() as undo:
        for optimizer in optimizers:
            attributes = vars(optimizer)
            if "param_groups" in attributes and attributes.get("state") == {}:
                undo.callback(_restorer(optimizer))
        yield


def _restorer(optimizer: Optimizer) -> Callable[[], None]:
    dicts = [vars(optimizer), optimizer.state, *optimizer.param_groups]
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
