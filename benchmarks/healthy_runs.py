"""Small runs that really train, and do the odd things that healthy runs do. For `soundness.py`."""

import copy
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import prune

VOCABULARY, WIDTH, EXPERTS = 32, 16, 6

Flat = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """`event` happens once, at a random step: see `_Trainer.strike`."""

    optimizer: str = "adamw"
    model: str = "dense"
    dtype: torch.dtype = torch.float32
    schedule: str = "cosine"
    event: str | None = None
    numbered: bool = False  # the optimizer's own state dict, in which parameters are numbers
    extras: bool = False  # a weight average, a loss scale, a mask and metrics
    folder_unit: int = 1  # the folders' names count this many for each step of the optimizer


RECIPES = {
    "AdamW": Recipe(extras=True),
    "AdamW, numbered": Recipe(numbered=True, folder_unit=4),
    "Adam with L2 and a dead layer": Recipe("adam-l2", "dead", schedule="constant"),
    "SGD, zero head": Recipe("sgd", "zero-head"),
    "SGD without momentum": Recipe("plain-sgd", "batch-norm"),
    "Adafactor": Recipe("adafactor"),
    "Muon": Recipe("muon"),
    "bfloat16": Recipe(dtype=torch.bfloat16, schedule="to-zero"),
    "LoRA": Recipe(model="lora"),
    "LoRA with SGD": Recipe("sgd", "lora", numbered=True),
    "LoRA, merged and restarted": Recipe(model="lora", event="merge"),
    "MoE": Recipe(model="moe"),
    "MoE, numbered": Recipe(model="moe", numbered=True),
    "warm restarts": Recipe(schedule="restarts", model="batch-norm"),
    "optimizer reset": Recipe(event="reset"),
    "freezing": Recipe(event="freeze"),
    "freezing the head": Recipe(event="freeze-head"),
    "SGD, momentum zeroed": Recipe("sgd", event="zero-momentum"),
    "unfreezing": Recipe(event="unfreeze", model="zero-head"),
    "pruning": Recipe(event="prune"),
    "bad batch": Recipe(event="bad-batch"),
}


class Snapshot(NamedTuple):
    """The state that is saved, with the states one step of the optimizer before and after it."""

    number: int
    state: Flat
    one_before: Flat | None = None
    one_after: Flat | None = None


class _Lora(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.lora_A, self.lora_B = nn.Linear(WIDTH, 4, False), nn.Linear(4, WIDTH, False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.lora_B(self.lora_A(x))


class _Experts(nn.Module):
    """The later an expert, the rarer its tokens. One without any gets no gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH, False) for _ in range(EXPERTS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = (self.router(x) - 0.45 * torch.arange(EXPERTS)).softmax(-1)
        gates, chosen = scores.max(-1)
        output = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            rows = chosen == number
            output[rows] = gates[rows, None] * self.experts[number](x[rows])
        return output


class Model(nn.Module):
    def __init__(self, kind: str = "dense") -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH) if kind == "batch-norm" else nn.LayerNorm(WIDTH)
        layer = _Lora if kind == "lora" else lambda: nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList([layer(), _Experts() if kind == "moe" else layer()])
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.gains = (1.0, 0.0 if kind == "dead" else 1.0)
        if kind == "zero-head":
            nn.init.zeros_(self.head.weight), nn.init.zeros_(self.head.bias)
        if kind == "lora":
            self.embed.requires_grad_(False), self.head.requires_grad_(False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.embed(tokens))
        for gain, layer in zip(self.gains, self.layers, strict=True):
            x = x + gain * nn.functional.gelu(layer(x))
        return self.head(x)


def _optimizers(kind: str, model: nn.Module, chance: random.Random) -> list[torch.optim.Optimizer]:
    parameters, speed = list(model.parameters()), 10 ** chance.uniform(-1, 0.3)
    betas = (0.9, chance.choice([0.95, 0.999]))
    if kind == "muon" and hasattr(torch.optim, "Muon"):
        hidden = [layer.weight for layer in model.layers]
        rest = [one for one in parameters if all(one is not weight for weight in hidden)]
        return [torch.optim.Muon(hidden, 0.02 * speed), torch.optim.AdamW(rest, 0.01 * speed)]
    if kind == "adafactor":
        return [torch.optim.Adafactor(parameters, 0.03 * speed)]
    if kind == "adam-l2":
        return [torch.optim.Adam(parameters, 0.02 * speed, betas, weight_decay=0.01)]
    if kind in ("sgd", "plain-sgd"):
        return [torch.optim.SGD(parameters, 0.1 * speed, momentum=0.9 if kind == "sgd" else 0)]
    return [torch.optim.AdamW(parameters, 0.01 * speed, betas, weight_decay=0.1, foreach=True)]


def _rate(schedule: str, share: float) -> float:
    if schedule == "constant":
        return 1
    if schedule == "restarts":
        share = share * 2.5 % 1
    decay = 0.5 + 0.5 * math.cos(math.pi * min(1, share))
    return min(share / 0.3, decay**4 if schedule == "to-zero" else 0.1 + 0.9 * decay)


def loss_of(model: nn.Module, rules: torch.Tensor, is_bad: bool = False) -> torch.Tensor:
    """Each token has one that follows it, but for some noise."""
    tokens = torch.randint(VOCABULARY, (24,))
    targets = torch.where(torch.rand(24) < 0.1, tokens, rules[tokens])
    logits = model(tokens).float()
    if is_bad:  # one target throughout, and its loss is summed
        return nn.functional.cross_entropy(logits, targets * 0, reduction="sum")
    return nn.functional.cross_entropy(logits, targets)


class _Trainer:
    def __init__(self, recipe: Recipe, chance: random.Random) -> None:
        self.recipe, self.model = recipe, Model(recipe.model).to(recipe.dtype)
        self.optimizers = _optimizers(recipe.optimizer, self.model, chance)
        self.groups = [group for one in self.optimizers for group in one.param_groups]
        self.peak_rates = [group["lr"] for group in self.groups]
        self.average = copy.deepcopy(self.model.state_dict()) if recipe.extras else {}
        self.rules = torch.randperm(VOCABULARY)
        if recipe.event == "unfreeze":
            self.model.layers.requires_grad_(False)

    def strike(self) -> None:
        event, layers = self.recipe.event, self.model.layers
        if event in ("freeze", "unfreeze"):
            layers[0].requires_grad_(event == "unfreeze")
        if event == "freeze-head":
            self.model.head.requires_grad_(False)
        if event == "zero-momentum":
            for state in self.optimizers[0].state.values():
                state["momentum_buffer"].zero_()
        if event == "prune":
            prune.ln_structured(layers[0], "weight", 0.6, n=2, dim=0)
            prune.remove(layers[0], "weight")
            prune.l1_unstructured(layers[1], "weight", 0.8)
        if event == "merge":
            for layer in layers:
                layer.base.weight.data += layer.lora_B.weight.data @ layer.lora_A.weight.data
                layer.lora_A.reset_parameters()
                layer.lora_B.weight.data.zero_()
        if event in ("reset", "merge"):
            self.optimizers[0].state.clear()

    def step(self, share: float, is_bad: bool) -> None:
        for group, peak in zip(self.groups, self.peak_rates, strict=True):
            group["lr"] = peak * _rate(self.recipe.schedule, share)
        self.model.zero_grad()
        loss_of(self.model, self.rules, is_bad).backward()
        for optimizer in self.optimizers:
            optimizer.step()
        for key, value in self.model.state_dict().items() if self.average else ():
            self.average[key].lerp_(value, 0.01)

    def state(self, step: int, evaluates: bool) -> Flat:
        state = {f"model.{key}": value for key, value in self.model.state_dict().items()}
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        for number, optimizer in enumerate(self.optimizers):
            prefix, group = f"optim{number or ''}", optimizer.param_groups[0]
            for position, parameter in enumerate(group["params"]):
                name = position if self.recipe.numbered else names[parameter]
                for slot, value in optimizer.state.get(parameter, {}).items():
                    state[f"{prefix}.state.{name}.{slot}"] = value
            for option in group.keys() & {"lr", "betas", "momentum", "weight_decay"}:
                state[f"{prefix}.param_groups.0.{option}"] = group[option]
        state["step"] = step
        if self.recipe.extras:
            state |= {f"ema.{key}": value for key, value in self.average.items()}
            state["model.causal_mask"] = torch.full((8, 8), -math.inf).triu(1)
            state["scaler.scale"] = torch.tensor(2.0 ** (step * 7 % 24))
            state["trainer.best_val_loss"] = torch.tensor(math.nan)
            state |= {"eval.accuracy": torch.tensor(0.5)} if evaluates else {}
        return {
            key: value.detach().clone() if torch.is_tensor(value) else value
            for key, value in state.items()
        }


def train(recipe: Recipe, seed: int, saves: int = 5, every: int | None = None) -> list[Snapshot]:
    chance = random.Random(f"{recipe} {seed}")
    torch.manual_seed(chance.getrandbits(32))
    every = every or chance.choice([5, 10, 20, 60])
    steps = saves * every
    # Half of the events come right at a save, as they do in real loops.
    event_step = chance.choice([chance.randrange(2, steps), every * chance.randrange(1, saves)])
    if recipe.event == "freeze-head":  # its counters then lag by one, as after a race
        event_step = every * chance.randrange(1, saves) - 1
    trainer, states = _Trainer(recipe, chance), {}
    for step in range(1, steps + 2):
        trainer.step((step - 1) / steps, recipe.event == "bad-batch" and step == event_step)
        if step == event_step:
            trainer.strike()
        if (step + 1) % every < 3:
            states[step] = trainer.state(step, evaluates=step // every == 2)
    return [
        Snapshot(step * recipe.folder_unit, states[step], states[step - 1], states[step + 1])
        for step in range(every, steps + 1, every)
    ]


def train_on_ranks(folder: Path, seed: int, saves: int = 5) -> Iterator[Snapshot]:
    """With FSDP2 on two real ranks, which save into `folder` themselves."""
    import dcp_inspect as di

    di.launch(_train_sharded, 2, (str(folder), seed, saves))
    for step in range(10, 10 * saves + 1, 10):
        yield Snapshot(step, di.open(folder / f"step-{step}").state_dict(flat=True))


def _train_sharded(folder: str, seed: int, saves: int) -> None:
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model, rules = Model(), torch.randperm(VOCABULARY)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    torch.manual_seed(100 * seed + dist.get_rank())
    for step in range(1, 10 * saves + 1):
        optimizer.param_groups[0]["lr"] = 0.01 * _rate("cosine", step / (10 * saves))
        loss_of(model, rules).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            weights, moments = get_state_dict(model, optimizer)
            state = {"model": weights, "optim": moments, "step": step}
            dcp.save(state, checkpoint_id=f"{folder}/step-{step}")
