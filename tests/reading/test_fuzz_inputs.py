"""The fuzzer's targets, on their seeds, on seeded mutations, and on what once broke them."""

import random

import pytest

import dcp_inspect as di
from dcp_inspect.formats.pickle import runs
from fuzz.mutations import mutated, with_another_value
from fuzz.targets import DATA, TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_only_checkpoint_error_is_raised(name, monkeypatch):
    monkeypatch.setattr(runs, "PATIENCE", 0)
    target, rng = TARGETS[name], random.Random(name)
    seeds = target.seeds()
    assert target.use(seeds[0]), "the seed must be taken for sound"
    failures = [file.read_bytes() for file in (DATA / "fuzz" / name).glob("*")]
    changed = [with_another_value(seeds[0], rng) for _ in range(4)]
    changed += [mutated(rng.choice(seeds), rng) for _ in range(12)]
    noticed = 0
    for data in [*failures, *filter(None, changed)]:
        try:
            noticed += not target.use(data)
        except di.CheckpointError:
            noticed += 1
    assert noticed, "the mutations must reach the parser"
