"""What `selftest` tries: a launch, two round trips, a sealed save and resume, and the scenarios."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import dcp_inspect as di
from dcp_inspect import scenarios, testing
from dcp_inspect.cli.selftest import on_ranks
from dcp_inspect.cli.selftest.machine import Machine
from dcp_inspect.cli.selftest.running import Failed, Skipped, Trial
from dcp_inspect.formats import seal_file
from dcp_inspect.wording import counted

_RANKS_ON_ONE_DEVICE = 4
_MOST_RANKS = 8


def trials_for(machine: Machine) -> list[Trial]:
    """The trials of our own have a rank for each GPU, since only then do they use NCCL."""
    if machine.gpus == 0:
        world_sizes = [_RANKS_ON_ONE_DEVICE]
    elif machine.gpus == 1:  # one rank alone shards nothing, so several also share the card
        world_sizes = [1, _RANKS_ON_ONE_DEVICE]
    else:
        world_sizes = [min(machine.gpus, _MOST_RANKS)]
    trials = [Trial("nccl", partial(_nccl, machine))]
    for ranks in world_sizes:
        trials += [
            Trial("launch", partial(_launch, machine, ranks)),
            Trial("round-trip", partial(_round_trip, machine, ranks, None)),
            Trial("storage-reader", partial(_round_trip, machine, ranks, on_ranks.our_reader)),
            Trial("seal-and-resume", partial(_seal_and_resume, machine, ranks)),
        ]
    for name in scenarios.names():
        trials.append(Trial(name, partial(_scenario, machine, name)))
    return trials


def _nccl(machine: Machine) -> str:
    """A line of its own, so that no report seems to have tried several GPUs if it has not."""
    if machine.gpus < 2:
        raise Skipped(f"it takes two GPUs, and {machine.gpus or 'none'} is in use")
    if not machine.has_nccl:
        raise Skipped("this torch was built without NCCL")
    return _launch(machine, machine.gpus)


def _launch(machine: Machine, ranks: int) -> str:
    sums = di.launch(on_ranks.sum_of_ranks, ranks, timeout=None, device=machine.device)
    expected = ranks * (ranks + 1) // 2
    if sums != [expected] * ranks:
        raise Failed(f"all_reduce gave {list(sums)}, where each rank should have {expected}")
    return f"all_reduce, {counted(ranks, 'rank')} on {sums.device} over {sums.backend}"


def _round_trip(machine: Machine, ranks: int, reader: Any) -> str:
    is_two_dimensional = ranks >= 4 and ranks % 2 == 0
    report = di.roundtrip(
        partial(on_ranks.tensors, 0),
        (2, ranks // 2) if is_two_dimensional else ranks,
        _loading_ranks(ranks),
        load_build=partial(on_ranks.tensors, 1),
        reader=reader,
        timeout=None,
        device=machine.device,
        in_group=False,
    )
    if not report.ok:
        raise Failed(str(report))
    return f"{counted(len(report.keys), 'key')}, {_where_trips_ran(machine, [report])}"


def _seal_and_resume(machine: Machine, ranks: int) -> str:
    """The newest step is damaged, so the resume has to find that out and take the one before."""
    launch = partial(di.launch, timeout=None, device=machine.device)
    last = on_ranks.STEPS
    with tempfile.TemporaryDirectory(prefix="dcp-selftest-") as folder:
        run = Path(folder, "run")
        saved = launch(on_ranks.train_and_save, ranks, (run,))
        for step in run.iterdir():
            if not (step / seal_file.NAME).exists():
                raise Failed(f"{step.name} was saved without a seal")
            report = di.open(step).check(deep=True)
            if not report.ok:
                raise Failed(str(report))
        newest = run / f"step-{last}"
        intact = newest.rename(Path(folder, "intact"))
        testing.flip_bit(intact, newest, "model.weight")
        steps = launch(on_ranks.resume_and_compare, _loading_ranks(ranks), (run,))
    if set(steps) != {last - 1}:
        raise Failed(f"the ranks resumed from the steps {list(steps)}, and not from {last - 1}")
    where = _where(machine, {len(saved), len(steps)}, {saved.device, steps.device})
    return f"{last} saves, the last damaged and passed over, {where}"


def _scenario(machine: Machine, name: str) -> str:
    report = scenarios.run(name, device=machine.device)
    if report.skipped:
        raise Skipped(report.skipped)
    cases = report.cases
    if report.ok:
        return (
            f"{counted(len(cases), 'case')}, {_where_trips_ran(machine, report.reports.values())}"
        )
    wrong = cases[~cases["ok"]]
    lines = [f"{len(wrong)} of {counted(len(cases), 'case')} went wrong"]
    lines += report.findings["message"].tolist()
    lines += ["The first of them:", str(report.reports[wrong["case"].iloc[0]])]
    raise Failed("\n".join(lines))


def _loading_ranks(saving_ranks: int) -> int:
    """Fewer, so that the shards are cut anew, but not so few that a GPU has no peer."""
    return saving_ranks - 1 if saving_ranks > 2 else saving_ranks


def _where_trips_ran(machine: Machine, reports: Iterable[di.RoundTripReport]) -> str:
    world_sizes: set[int] = set()
    devices: set[str] = set()
    for report in reports:
        world_sizes.update(report.ranks.groupby("phase").size())
        devices.update(report.ranks["device"])
    return _where(machine, world_sizes, devices)


def _where(machine: Machine, world_sizes: Collection[int], devices: set[str]) -> str:
    """`devices` is what the ranks themselves reported."""
    if devices != {machine.device}:
        raise Failed(f"it ran on {' and '.join(sorted(devices))}, and not on {machine.device}")
    ranks = counted(max(world_sizes), "rank")
    if len(world_sizes) > 1:
        ranks = f"{min(world_sizes)} to {ranks}"
    return f"{ranks} on {machine.device} over {machine.backends(world_sizes)}"
