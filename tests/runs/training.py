"""A small language model that really trains, saves as four ranks would, and can be made to fail."""

import math
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from dcp_inspect import testing

VOCABULARY, WIDTH, LENGTH, RANKS = 48, 16, 12, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 64, bias=False), nn.Linear(64, WIDTH, bias=False)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads, is_causal=True))
        return x + self.down(nn.functional.gelu(self.up(nn.functional.layer_norm(x, (WIDTH,)))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.Sequential(*(Block() for _ in range(4)))
        self.register_buffer("position", torch.randn(LENGTH, WIDTH))

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens) + self.position))


def with_zero_head():
    model = Model()
    nn.init.zeros_(model.head.weight)
    return model


def in_bfloat16():
    return Model().bfloat16()


def with_batch_norm():
    model = Model()
    for block in model.layers:
        block.norm = nn.Sequential(
            nn.Flatten(0, 1), nn.BatchNorm1d(WIDTH), nn.Unflatten(0, (-1, LENGTH))
        )
    return model


def batch(rules):
    """Each token follows from the one before it, but for some noise."""
    tokens = [torch.randint(VOCABULARY, (16,))]
    for _ in range(LENGTH):
        noise = torch.randint(VOCABULARY, (16,))
        tokens.append(torch.where(torch.rand(16) < 0.1, noise, rules[tokens[-1]]))
    return torch.stack(tokens, 1)


def cosine(share):
    return min(share / 0.25, 0.5 + 0.5 * math.cos(math.pi * max(0, share - 0.25) / 0.76))


SCHEDULES = {
    "cosine": cosine,
    "linear": lambda share: min(share / 0.1, (1 - share) / 0.9),
    "steps": lambda share: 0.1 ** int(share * 2.6),
    "constant": lambda share: 1,
}


@contextmanager
def one_thread():
    """On a busy machine, threads make such small operations a hundred times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
def train(
    folder,
    fault=None,
    *,
    at=85,
    steps=120,
    every=10,
    seed=0,
    schedule="cosine",
    beta2=0.95,
    lr=3e-3,
    build=Model,
    sgd=False,
):
    """The `fault` strikes at step `at`. Returns the folder."""
    torch.manual_seed(seed)
    model, rules, boost = build(), torch.randperm(VOCABULARY), 1
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, beta2), foreach=True)
    if sgd:
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for step in range(1, steps + 1):
        strikes = fault if step == at else None
        boost *= 10 if strikes == "wrong learning rate" else 1
        optimizer.param_groups[0]["lr"] = boost * lr * SCHEDULES[schedule](step / steps)
        if strikes == "reset moments":
            optimizer.state.clear()
        tokens = batch(rules)
        targets, weight = tokens[:, 1:], 1
        if strikes == "bad batch":  # one token throughout, with its loss summed and not averaged
            targets, weight = torch.zeros_like(targets), LENGTH
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).float().mT, targets)
        optimizer.zero_grad()
        (loss * weight).backward()
        if strikes == "bad gradient":
            model.layers[2].up.weight.grad.chunk(RANKS)[3].mul_(100)
        if fault == "frozen layer" and step >= at:
            model.layers[1].zero_grad()
        optimizer.step()
        if fault != "stale weights" or step < at:
            weights = {name: value.clone() for name, value in model.state_dict().items()}
        if step % every == 0:
            state = {name: optimizer.state[p] for name, p in model.named_parameters()}
            groups = [optimizer.param_groups[0] | {"params": list(state)}]
            saved = {"model": weights, "optim": {"state": state, "param_groups": groups}}
            testing.healthy(Path(folder, f"step-{step}"), saved | {"step": step}, ranks=RANKS)
    return folder
