"""A small training job in many variants, and what really happens when one resumes from another."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from tests.preflight.support import load

OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01),
    "amsgrad": lambda groups: torch.optim.AdamW(groups, lr=0.01, amsgrad=True),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.01),
    "momentum": lambda groups: torch.optim.SGD(groups, lr=0.01, momentum=0.5),
}


@dataclass(frozen=True)
class Variant:
    form: str = "named"  # or "flat", or "numbered" as by optimizer.state_dict()
    optimizer: str = "adamw"
    groups: tuple = (("embed", "head", "attn", "experts", "first", "second"),)
    frozen: tuple = ()
    unused: tuple = ()
    tied: bool = False
    fused: bool = False
    stacked: bool = False
    table: bool = False  # a buffer that is not saved
    extra: bool = False
    scheduled: bool = False
    # Only for a target:
    stepped: bool = False
    meta: bool = False
    partial: bool = False
    stateful: bool = True


def linear(outputs=2):
    return nn.Linear(2, outputs, bias=False)


class Net(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 2), linear(5)
        parts = (
            {"qkv": linear(4)} if variant.fused else {"q": linear(), "k": linear(1), "v": linear(1)}
        )
        self.attn = nn.ModuleDict(parts)
        self.experts = (
            nn.Parameter(torch.randn(2, 3, 2))
            if variant.stacked
            else nn.ModuleList([linear(3), linear(3)])
        )
        self.first, self.second = linear(), linear()
        if variant.extra:
            self.register_buffer("extra", torch.ones(7))
        if variant.table:
            self.register_buffer("table", torch.arange(3.0), persistent=False)
        self.arrange(variant)

    def arrange(self, variant):
        if variant.tied:
            self.head.weight = self.embed.weight
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name.partition(".")[0] not in variant.frozen)


def by_part(tensors):
    """Fused and stacked tensors under the names of their parts."""
    found = dict(tensors)
    if (qkv := found.pop("attn.qkv.weight", None)) is not None:
        parts = qkv.split([2, 1, 1]) if qkv.ndim else [qkv] * 3
        found |= {f"attn.{name}.weight": part for name, part in zip("qkv", parts, strict=True)}
    if (experts := found.pop("experts", None)) is not None:
        found |= {f"experts.{n}.weight": experts[n] if experts.ndim else experts for n in (0, 1)}
    return found


class Job:
    def __init__(self, variant, allocated=True):
        self.variant = variant
        with torch.device("meta" if variant.meta else "cpu"):
            self.model = Net(variant)
        if variant.meta and allocated:
            self.model.to_empty(device="cpu").arrange(variant)
            for tensor in (*self.model.parameters(), *self.model.buffers()):
                tensor.detach().fill_(torch.nan)
        named = list(self.model.named_parameters())
        groups = [
            [pair for part in parts for pair in named if pair[0].startswith(part)]
            for parts in variant.groups
        ]
        if variant.form != "numbered" or not all(
            groups
        ):  # torch refuses names beside an empty group
            groups = [[parameter for _, parameter in group] for group in groups]
        self.optimizer = OPTIMIZERS[variant.optimizer](
            [{"params": group, "weight_decay": 0.1 * n} for n, group in enumerate(groups)]
        )
        if variant.scheduled:
            torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
        self.options = StateDictOptions(flatten_optimizer_state_dict=variant.form == "flat")
        if variant.stepped:
            self.step()

    def step(self):
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and not name.startswith(self.variant.unused):
                parameter.grad = torch.randn_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self):
        if self.variant.form == "numbered":
            return {"model": self.model.state_dict(), "optim": self.optimizer.state_dict()}
        model, optim = get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": model, "optim": optim}

    def load_state_dict(self, state):
        if self.variant.form == "numbered":
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optim"])
        else:
            set_state_dict(
                self.model,
                self.optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optim"],
                options=self.options,
            )

    def target(self):
        return {"job": self if self.variant.stateful else self.state_dict()}

    def planner(self):
        return DefaultLoadPlanner(allow_partial_load=self.variant.partial)

    def moments(self, slot):
        named = self.model.named_parameters()
        states = {name: self.optimizer.state.get(parameter, {}) for name, parameter in named}
        return by_part({name: state[slot] for name, state in states.items() if slot in state})

    def trained_parts(self):
        held = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        named = self.model.named_parameters(remove_duplicate=False)
        return by_part({name: p for name, p in named if p.requires_grad and id(p) in held})

    def resume(self, ckpt, saver):
        """Load, restore and step. Returns what went wrong: nothing, an error's text, or names."""
        target = self.target()
        if error := load(target, ckpt, planner=self.planner()):
            return error
        try:
            if not self.variant.stateful:
                self.load_state_dict(target["job"])
            wrong = self.wrong(saver)
            self.step()
        except Exception as error:
            return repr(error)
        return wrong

    def wrong(self, saver):
        own, truth = (by_part(job.model.state_dict()) for job in (self, saver))
        wrong = {name for name, tensor in self.model.named_buffers() if tensor.isnan().any()}
        wrong |= {name for name in own if name in truth and not own[name].equal(truth[name])}
        for slot in ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"):
            own, truth = self.moments(slot), saver.moments(slot)
            for name in self.trained_parts():
                if (name in truth and not (name in own and own[name].equal(truth[name]))) or (
                    name in own and own[name].isnan().any()
                ):
                    wrong.add(name)
        return wrong
