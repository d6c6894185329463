"""Seeded pairs of saves from small real training runs, with the state dict changed in between.

`python -m tests.check.changed_jobs FIRST LAST` counts what `recover` makes of a range of seeds.
"""

import copy
import os
import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import dcp_inspect as di


def trained_states(seed):
    """Two steps of one job, each as a number and a flat state dict."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    width = rng.choice([8, 16, 32, 64])
    model = nn.Sequential(nn.Embedding(24, width))
    for _ in range(rng.randint(2, 3)):
        model.extend([nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()])
    model.append(nn.Linear(width, 24, bias=False))
    if rng.random() < 0.4:
        model[-1].weight = model[0].weight
    betas = (0.9, rng.choice([0.95, 0.999]))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas, foreach=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    average = copy.deepcopy(model[1]).requires_grad_(False) if rng.random() < 0.3 else None
    first = rng.choice([5, 20, 40])
    steps = (first, first + rng.choice([1, 10, 40]))
    for step in range(1, steps[1] + 1):
        loss = nn.functional.cross_entropy(
            model(torch.randint(24, (16,))), torch.randint(24, (16,))
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if average:
            average.weight.lerp_(model[1].weight.detach(), 0.1)
        if step in steps:
            state = {f"model.{key}": value for key, value in model.state_dict().items()}
            state |= _flat_optimizer(model, optimizer)
            state |= {f"scheduler.{key}": value for key, value in scheduler.state_dict().items()}
            state |= {"average.weight": average.weight.data} if average else {}
            state |= {"step": step, "tokens": torch.tensor(16 * step), "rng": torch.get_rng_state()}
            yield step, copy.deepcopy(state)


def _flat_optimizer(model, optimizer):
    flat = {}
    for name, parameter in model.named_parameters():
        for slot, value in optimizer.state[parameter].items():
            flat[f"optim.state.{name}.{slot}"] = value
    names = [name for name, _ in model.named_parameters()]
    for option, value in (optimizer.param_groups[0] | {"params": names}).items():
        flat[f"optim.param_groups.0.{option}"] = value
    return flat


def _kind(value):
    return (value.dtype, value.shape) if torch.is_tensor(value) else "object"


def _swap_two_keys(pairs, rng):
    first = rng.randrange(len(pairs))
    alike = [n for n, (_, value) in enumerate(pairs) if _kind(value) == _kind(pairs[first][1])]
    second = rng.choice(alike)
    pairs[first], pairs[second] = pairs[second], pairs[first]


def _reorder_layers(pairs, rng):
    """In the model, in the optimizer's state or in both."""
    for prefix in rng.choice([["model."], ["optim.state."], ["model.", "optim.state."]]):
        first = [n for n, (key, _) in enumerate(pairs) if key.startswith(f"{prefix}1.")]
        second = [n for n, (key, _) in enumerate(pairs) if key.startswith(f"{prefix}4.")]
        for one, other in zip(first, second, strict=False):
            pairs[one], pairs[other] = pairs[other], pairs[one]


def _move_a_key(pairs, rng):
    pairs.insert(rng.randrange(len(pairs)), pairs.pop(rng.randrange(len(pairs))))


def _new_weight(pairs, rng):
    """A place, and a new key with unrelated values of the shape that lies there."""
    weights = [n for n, (key, _) in enumerate(pairs) if key.endswith(("weight", "bias"))]
    place = rng.choice(weights)
    like = pairs[place][1]
    return place, (f"new{rng.random()}", like.mean() + like.std() * torch.randn_like(like))


def _insert_a_key(pairs, rng):
    pairs.insert(*_new_weight(pairs, rng))


def _replace_a_key(pairs, rng):
    place, pair = _new_weight(pairs, rng)
    pairs[place] = pair


def _remove_a_key(pairs, rng):
    del pairs[rng.randrange(len(pairs))]


CHANGES = [
    _swap_two_keys,
    _reorder_layers,
    _move_a_key,
    _insert_a_key,
    _replace_a_key,
    _remove_a_key,
]


def killed_save(folder, states, seed, is_changed):
    """Saves both steps, the later without metadata. Returns its path and what it was given."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    threads, is_sorted = rng.choice([(1, False), (1, False), (1, True), (2, False)])
    for number, (step, state) in enumerate(states):
        pairs = list(state.items())
        for _ in range(rng.randint(1, 2) if is_changed and number else 0):
            rng.choice(CHANGES)(pairs, rng)
        if is_sorted:  # as torch writes from a GPU
            pairs.sort(key=lambda pair: pair[1].nbytes if torch.is_tensor(pair[1]) else 0)
        path = folder / f"step_{step}"
        writer = dcp.FileSystemWriter(path, sync_files=False, thread_count=threads)
        dcp.save(dict(pairs), storage_writer=writer)
    (path / ".metadata").unlink()
    if is_changed and rng.random() < 0.6:
        for file in sorted(path.glob("*.distcp")):
            os.truncate(file, int(file.stat().st_size * rng.uniform(0.2, 1)))
    return path, dict(pairs)


def right_and_wrong(ckpt, saved):
    """The keys that read with their own values, and those that read with others."""
    right, wrong = [], []
    for key in ckpt.check().intact_keys:
        value = ckpt.read(key)
        if key not in saved or _kind(value) != _kind(saved[key]):
            is_right = False
        elif torch.is_tensor(value):
            is_right = torch.equal(value, saved[key])
        else:
            is_right = value == saved[key]
        (right if is_right else wrong).append(key)
    return right, wrong


def survey(seeds, folder, changes=4):
    """For each seed: one unchanged job, and some changed ones. Also returns the wrong keys."""
    counts, wrong_keys = Counter(), []
    for seed in seeds:
        states = list(trained_states(seed))
        for variant in range(changes + 1):
            job = "changed" if variant else "unchanged"
            run = folder / f"{seed}-{variant}"
            path, saved = killed_save(run, states, 100 * seed + variant, bool(variant))
            counts[f"{job} runs"] += 1
            try:
                ckpt = di.recover(path)
            except di.CheckpointError:
                counts[f"{job} runs refused"] += 1
                continue
            right, wrong = right_and_wrong(ckpt, saved)
            counts[f"{job} keys"] += len(saved)
            counts[f"{job} keys proven"] += len(right)
            counts[f"{job} runs whole"] += len(right) == len(saved)
            wrong_keys += [(seed, variant, key) for key in wrong]
    return counts, wrong_keys


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        print(*survey(range(int(sys.argv[1]), int(sys.argv[2])), Path(scratch)), sep="\n")
