"""Both kinds of error of `scan`: faults that it misses, and healthy steps that it rejects.

Every run of `healthy_runs.py` is saved and scanned. Then each fault of `injected_faults.py` is put
into a random step. The scan must name the step before it, and must accept the step after it. A
fault that leaves a state which healthy runs save too is counted apart, and needs only a warning.
"""

import random
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

import dcp_inspect as di
from benchmarks.harness import Result
from benchmarks.healthy_runs import RECIPES, Snapshot, train, train_on_ranks
from benchmarks.injected_faults import FAULTS, NotApplicable, Target, injected
from dcp_inspect import testing

# The rules were set on seeds up to 2002.
SEEDS = (3000, 3001)
_AMBIGUOUS_CODES = {"counters-disagree", "values-wiped", "weights-stale"}


class Trial(NamedTuple):
    run: str
    what: str  # a fault's name, "healthy" or "after a fault"
    is_right: bool
    detail: str
    is_ambiguous: bool = False


def run(work: Path, scale: float) -> list[Result]:
    torch.set_num_threads(1)
    trials: list[Trial] = []
    for seed in SEEDS[: max(1, round(len(SEEDS) * scale))]:
        for name, recipe in RECIPES.items():
            folder, snapshots = work / f"{name} {seed}", train(recipe, seed)
            save(folder, snapshots)
            trials += [*healthy_trials(folder), *fault_trials(folder, snapshots, FAULTS)]
        folder = work / f"FSDP2 on real ranks {seed}"
        snapshots = list(train_on_ranks(folder, seed))
        trials += [*healthy_trials(folder), *fault_trials(folder, snapshots, FAULTS)]
    faults = [one for one in trials if one.what not in ("healthy", "after a fault")]
    return [
        _share("injected faults that scan catches", [t for t in faults if not t.is_ambiguous]),
        _share("ambiguous ones that it reports", [t for t in faults if t.is_ambiguous]),
        _share("healthy steps that it accepts", [one for one in trials if one.what == "healthy"]),
        _share("the same, after a faulty step", [t for t in trials if t.what == "after a fault"]),
    ]


def _share(name: str, trials: list[Trial]) -> Result:
    wrong = [f"{one.what} in {one.run}" for one in trials if not one.is_right]
    detail = f"{len(trials) - len(wrong)} of {len(trials)}"
    if wrong:
        detail += f"; not {'; '.join(wrong)}"
    return Result(name, 100 * (1 - len(wrong) / len(trials)), "%", detail, at_least=100)


def save(folder: Path, snapshots: list[Snapshot]) -> None:
    """Now and then on another number of ranks."""
    chance, ranks = random.Random(folder.name), 4
    for snapshot in snapshots:
        ranks = chance.choice([2, 3, 4]) if chance.random() < 0.2 else ranks
        testing.healthy(folder / f"step-{snapshot.number}", snapshot.state, ranks=ranks)


def healthy_trials(folder: Path) -> Iterator[Trial]:
    for row in di.scan(folder, strict=True).itertuples():
        yield Trial(folder.name, "healthy", bool(row.ok), f"{row.name}: {row.detail}")


def fault_trials(
    folder: Path, snapshots: list[Snapshot], faults: Iterable[Callable[[Target], None]]
) -> Iterator[Trial]:
    names = [f"step-{snapshot.number}" for snapshot in snapshots]
    for fault in faults:
        seed = f"{folder.name} {fault.__name__}"
        at = random.Random(seed).randrange(1, len(snapshots))
        ranks = tuple(di.open(folder / names[one]).world_size for one in (at, at - 1))
        try:
            target = injected(fault, snapshots[at], snapshots[at - 1], ranks, seed)
        except NotApplicable:
            continue
        faulty = folder.with_name("faulty")
        for name in names[:at]:
            shutil.copytree(folder / name, faulty / name)
        testing.healthy(faulty / names[at], target.state, ranks=ranks[0])
        scan = di.scan(faulty)
        is_right = scan.newest_sound == str(faulty / names[at - 1])
        if target.is_ambiguous and not is_right:
            is_right = not _AMBIGUOUS_CODES.isdisjoint(scan["codes"].iloc[-1])
        yield Trial(folder.name, fault.__name__, is_right, names[at], target.is_ambiguous)
        for name in names[at + 1 : at + 2]:
            shutil.copytree(folder / name, faulty / name)
            scan = di.scan(faulty)
            detail = f"{fault.__name__}: {scan['detail'].iloc[-1]}"
            yield Trial(folder.name, "after a fault", bool(scan["ok"].iloc[-1]), detail)
        shutil.rmtree(faulty)
