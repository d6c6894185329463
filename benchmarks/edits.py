"""Lazy edits against a plain export and against stock torch, and the storage reader."""

import shutil
import warnings
from pathlib import Path

from benchmarks.export import RANKS, ROW, remove, save_on_ranks
from benchmarks.harness import Result, measure

# torch's meta device imports its compiler on first use, which takes a second or two.
IMPORTS = ("torch.distributed.checkpoint", "torch._dynamo", "dcp_inspect.values.lazy.state")
IMPORTS += ("dcp_inspect.export.run", "dcp_inspect.values.storage_reader")
MAX_EDIT_MB = 256


def run(work: Path, scale: float) -> list[Result]:
    layers = {
        f"{n}.{part}": (ROW, 0, "float32")
        for n in range(max(1, round(5 * scale)))
        for part in "qkv"
    }
    size = save_on_ranks(work / "model", layers)
    results = [*_joins(work, size), _average(work, size), _load(work / "model", size, "large")]
    shutil.rmtree(work / "model")
    count = round(5000 * scale)
    save_on_ranks(work / "small", {f"w{n}": (RANKS, None, "bfloat16") for n in range(count)})
    results.append(_load(work / "small", f"{count:,} tensors", "small"))
    shutil.rmtree(work / "small")
    return [*results, *_memory(work, scale)]


def _in_turns(work: Path, *jobs: tuple) -> list[float]:
    """The quickest seconds of each job."""
    seconds = []
    for job in jobs * 3:
        seconds.append(measure(*job, imports=IMPORTS).seconds)
        remove(work / "out")
    return [min(seconds[number :: len(jobs)]) for number in range(len(jobs))]


def _joins(work: Path, size: str) -> list[Result]:
    edits = ("none", "rename", "join")
    plain, *edited = _in_turns(work, *((_export, work / "model", work / "out", e) for e in edits))
    return [
        Result(
            f"DCP export that only {edit}s, over a plain one",
            seconds / plain,
            "x",
            f"{size}: {seconds:.2f} s against {plain:.2f} s",
            at_most=1.3,
        )
        for edit, seconds in zip(edits[1:], edited, strict=True)
    ]


def _average(work: Path, size: str) -> Result:
    steps = [shutil.copytree(work / "model", work / f"step{n}") for n in range(4)]
    ours, stock = _in_turns(
        work, *((job, steps, work / "out") for job in (_lazy_mean, _stock_mean))
    )
    for step in steps:
        shutil.rmtree(step)
    detail = f"{size} each: {ours:.2f} s against {stock:.2f} s. Neither waits for the disk"
    return Result("average of 4 checkpoints, against torch", stock / ours, "x", detail, at_least=2)


def _load(folder: Path, size: str, kind: str) -> Result:
    runs = [measure(_timed_load, folder, ours, imports=IMPORTS).value for ours in (True, False) * 2]
    ours, stock = min(runs[::2]), min(runs[1::2])
    name = f"dcp.load of {kind} tensors with the storage reader, against torch's"
    detail = f"{size}: {ours:.2f} s against {stock:.2f} s"
    return Result(name, stock / ours, "x", detail, at_least=2)


def _memory(work: Path, scale: float) -> list[Result]:
    size = save_on_ranks(work / "huge", {"w": (round(2**17 * scale) // 64 * 64, 0, "float32")})
    results = []
    for edit in ("stack", "transpose", "permute rows", "arithmetic"):
        cost = measure(_export, work / "huge", work / "out", edit, imports=IMPORTS)
        remove(work / "out")
        name, detail = f"export of an edit ({edit}), memory", f"{size}, {cost.seconds:.1f} s"
        results.append(Result(name, cost.mb_above_imports, "MB", detail, at_most=MAX_EDIT_MB))
    shutil.rmtree(work / "huge")
    return results


def _export(source: Path, dest: Path, edit: str) -> None:
    import torch

    import dcp_inspect as di

    ckpt = di.open(source)
    edits = {
        "rename": lambda s: {f"model.{key}": value for key, value in s.items()},
        "join": lambda s: {
            key: torch.cat([s[key[:-1] + part] for part in "qkv"]) for key in s if key[-1] == "q"
        },
        "stack": lambda s: {"w": torch.stack(s["w"].chunk(2, 1))},
        "transpose": lambda s: {"w": s["w"].T},
        "permute rows": lambda s: {"w": s["w"].view(32, 2, -1, ROW).transpose(1, 2).flatten(0, 2)},
        "arithmetic": lambda s: {"w": (s["w"] * 3 - s["w"][0]).bfloat16()},
    }
    edited = ckpt if edit == "none" else di.open(edits[edit](ckpt.state_dict(lazy=True)))
    edited.export(dest, "dcp", sync=False)


def _lazy_mean(steps: list[Path], dest: Path) -> None:
    import dcp_inspect as di

    states = [di.open(step).state_dict(lazy=True) for step in steps]
    mean = {key: sum(state[key] for state in states) / len(states) for key in states[0]}
    di.open(mean).export(dest, "dcp", sync=False)


def _target(folder: Path) -> dict:
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is")
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {key: torch.zeros(e.size, dtype=e.properties.dtype) for key, e in entries.items()}


def _stock_mean(steps: list[Path], dest: Path) -> None:
    import torch.distributed.checkpoint as dcp

    total, one = _target(steps[0]), _target(steps[0])
    for step in steps:
        dcp.load(one, checkpoint_id=step)
        for key, value in one.items():
            total[key] += value
    mean = {key: value.div_(len(steps)) for key, value in total.items()}
    dcp.save(mean, storage_writer=dcp.FileSystemWriter(dest, sync_files=False))


def _timed_load(folder: Path, ours: bool) -> float:
    import time

    import torch.distributed.checkpoint as dcp

    import dcp_inspect as di

    target, started = _target(folder), time.perf_counter()
    reader = di.open(folder).storage_reader() if ours else dcp.FileSystemReader(folder)
    dcp.load(target, storage_reader=reader)
    return time.perf_counter() - started
