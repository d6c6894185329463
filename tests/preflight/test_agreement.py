"""Seeded random pairs of checkpoint and target, with real `dcp.load` as the judge."""

import pickle
import random
from collections import Counter
from itertools import count

import torch
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint._traverse import traverse_state_dict_v_2_3

import dcp_inspect as di
from tests.corpus import save
from tests.preflight.support import codes, load

NAMES = ["a", "b", "c", "d", "layers", "weight", "bias"]
WRAPPERS = ["module", "_orig_mod", "_checkpoint_wrapped_module", "outer"]
UNFILLED = -1


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def tree(rng, numbers, depth=0):
    """Each leaf has a value of its own, so that a load from the wrong key shows."""
    kind = rng.random() if depth else 1
    if depth == 3 or kind < 0.55:
        if rng.random() < 0.3:
            return next(numbers)
        shape = [rng.choice([1, 2, 3]) for _ in range(rng.randrange(3))]
        return torch.full(shape, float(next(numbers)))
    if kind < 0.65:
        return [tree(rng, numbers, depth + 1) for _ in range(rng.randint(1, 3))]
    return {name: tree(rng, numbers, depth + 1) for name in rng.sample(NAMES, rng.randint(1, 4))}


def mapped(node, change):
    if isinstance(node, dict):
        return {name: mapped(child, change) for name, child in node.items()}
    return [mapped(child, change) for child in node] if isinstance(node, list) else change(node)


def walk(node, path=()):
    yield path, node
    if isinstance(node, dict | list):
        for name, child in list(node.items() if isinstance(node, dict) else enumerate(node)):
            yield from walk(child, (*path, name))


def blank(leaf):
    return torch.full_like(leaf, UNFILLED) if isinstance(leaf, torch.Tensor) else UNFILLED


def mutate(rng, state):
    branch = rng.choice([node for _, node in walk(state) if isinstance(node, dict)])
    name = rng.choice([*branch] or ["new"])
    child = branch.pop(name, 0)
    tensor = child if isinstance(child, torch.Tensor) else torch.zeros(2)
    branch.update(
        rng.choice(
            [
                {},
                {name: child, "new": torch.zeros(2)},
                {name: child, "new": {}},
                {name: tensor[None]},
                {name: tensor.transpose(0, -1).clone()},
                {name: tensor.half()},
                {name: 0},
                {name: {}},
                {name: [child, {}]},
                {name: {"x": 0}},
                {name: {0: child}},
                {name: {rng.choice(WRAPPERS): child}},
                {rng.choice(WRAPPERS): {name: child}},
            ]
        )
    )


def write(rng, state, folder):
    if rng.random() < 0.2:
        flat = {}
        traverse_state_dict_v_2_3(state, lambda path, v: flat.update({".".join(map(str, path)): v}))
        return save(flat, folder, planner=DefaultSavePlanner(False, False))
    return save(state, folder)


def damage(rng, folder):
    data, kind = folder / "__0_0.distcp", rng.randrange(3)
    if kind == 0:
        data.write_bytes(data.read_bytes()[: rng.randrange(data.stat().st_size)])
        return
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    if kind == 1:
        del metadata.storage_data[rng.choice([*metadata.storage_data])]
    else:
        getattr(rng.choice([*metadata.state_dict_metadata.values()]), "chunks", []).clear()
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def loads_fully(target, ckpt, rng, **options):
    """The preflight report, and whether torch then filled every tensor and object."""
    tensors = [node for _, node in walk(target) if isinstance(node, torch.Tensor)]
    held = rng.random() < 0.05
    given = {name: Holder(node) if held else node for name, node in target.items()}
    report = ckpt.preflight(given, **options)
    if load(given, ckpt, **options) is not None:
        return report, False
    target.update({name: getattr(node, "state", node) for name, node in given.items()})
    objects = [node for _, node in walk(target) if isinstance(node, int)]
    return report, UNFILLED not in objects and not any((t == UNFILLED).any() for t in tensors)


def test_an_error_exactly_when_torch_raises_or_leaves_a_hole(tmp_path):
    seen = Counter()
    for seed in range(80):
        rng = random.Random(seed)
        state = tree(rng, count(1))
        folder = write(rng, mapped(state, lambda leaf: leaf), tmp_path / str(seed))
        if damaged := rng.random() < 0.15:
            damage(rng, folder)
        ckpt = di.open(folder)
        for changes in (0, 1, 1, 2, 3):
            target = mapped(state, lambda leaf: leaf)
            for _ in range(changes):
                mutate(rng, target)
            report, filled = loads_fully(mapped(target, blank), ckpt, rng)
            # A target that asks for nothing is an error here, and none to torch.
            assert report.ok == filled or codes(report) == {"nothing-matches"}, (seed, report)
            assert filled or not report.ok, (seed, report)
            assert report.ok or changes or damaged, (seed, report)
            seen.update([filled, *codes(report)])
    assert min(seen[True], seen[False]) > 100
    assert {"shape-mismatch", "kind-mismatch", "region-unfilled", "file-truncated"} < set(seen)


def test_a_found_rename_loads_each_value_into_its_own_place(tmp_path):
    repaired = 0
    for seed in range(60):
        rng = random.Random(seed)
        state = tree(rng, count(1))
        ckpt = di.open(write(rng, mapped(state, lambda leaf: leaf), tmp_path / str(seed)))
        branches = [node for _, node in walk(state) if isinstance(node, dict)]
        for branch in rng.sample(branches, min(2, len(branches))):
            inner = dict(branch)
            branch.clear()
            branch[rng.choice(WRAPPERS)] = inner
        target = mapped(state, blank)
        planner = di.RenamingPlanner(ckpt.preflight(target).rename)
        report, filled = loads_fully(target, ckpt, rng, planner=planner)
        assert report.ok == filled, (seed, report)
        if filled:
            loaded = dict(walk(target))
            tensors = [(p, node) for p, node in walk(state) if isinstance(node, torch.Tensor)]
            assert all(torch.equal(loaded[path], tensor) for path, tensor in tensors), seed
            repaired += 1
    assert repaired > 50
