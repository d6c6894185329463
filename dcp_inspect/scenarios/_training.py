"""The small model that the training scenarios share."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

WIDTH, HIDDEN, BLOCKS = 10, 16, 2


def model(device: str, blocks: Iterable[int] = range(BLOCKS)) -> nn.Sequential:
    """Blocks keep their names and their weights, whichever of them a rank builds."""
    return nn.Sequential(OrderedDict((f"block{n}", _block(n)) for n in blocks)).to(device)


def _block(seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    layers = OrderedDict(up=nn.Linear(WIDTH, HIDDEN), act=nn.Tanh(), down=nn.Linear(HIDDEN, WIDTH))
    return nn.Sequential(layers)


class Trainer:
    """A model and its AdamW as one Stateful, in the way that torch recommends."""

    def __init__(self, module: nn.Module, device: str, flatten: bool = False) -> None:
        self.model, self.device = module, device
        self.optimizer = torch.optim.AdamW(module.parameters(), lr=0.01, foreach=False)
        self._options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def step(self, number: int) -> torch.Tensor:
        """All ranks get the same batch, so the loss does not depend on the mesh."""
        batch = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(number))
        batch = batch.to(self.device)
        loss: torch.Tensor = (self.model(batch) - batch).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def trained(self) -> dict[str, Any]:
        self.step(0)
        return {"trainer": self}

    def state_dict(self) -> dict[str, Any]:
        weights, optimizer = get_state_dict(self.model, self.optimizer, options=self._options)
        return {"model": weights, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=self._options,
        )
