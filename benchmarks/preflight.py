"""Preflight with a rename search: how it grows, and what it costs beside torch's own planning."""

import time
import warnings
from pathlib import Path

from benchmarks.harness import Result, measure

KEYS = 30_000
GROWTH = 4
IMPORTS = ("dcp_inspect.preflight.report", "pandas")
SLOTS = ("step", "exp_avg", "exp_avg_sq")
EXPERTS = 16


def training_state(keys: int, parameter: str, device: str) -> dict:
    """A mixture of experts with Adam. All weights have one shape, so shapes tell nothing apart."""
    import torch

    names = [
        parameter.format(layer=n // (3 * EXPERTS), expert=n // 3 % EXPERTS, w=n % 3 + 1)
        for n in range(keys // (1 + len(SLOTS)))
    ]
    weight, step = torch.zeros(2, 2, device=device), torch.zeros((), device=device)
    state = {name: {slot: step if slot == "step" else weight for slot in SLOTS} for name in names}
    optimizer = {"state": state, "param_groups": [{"lr": 0.1, "params": names}]}
    return {"model": dict.fromkeys(names, weight), "optim": optimizer}


SAVED = "_orig_mod.layers.{layer}._checkpoint_wrapped_module.moe.{expert}.w{w}.weight"
TARGETS = {
    "wrappers": "layers.{layer}.moe.{expert}.w{w}.weight",
    "other nesting": "decoder.blocks.{layer}.experts.{expert}.w{w}.weight",
}


def _save(folder: Path, keys: int) -> None:
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is")
    writer = dcp.FileSystemWriter(folder, sync_files=False)
    dcp.save(training_state(keys, SAVED, "cpu"), storage_writer=writer)


def _preflight(folder: Path, keys: int, parameter: str) -> float:
    import dcp_inspect as di

    target = training_state(keys, parameter, "meta")
    started = time.process_time()
    report = di.open(folder).preflight(target)
    seconds = time.process_time() - started
    names = [training_state(keys, spelling, "meta")["model"] for spelling in (SAVED, parameter)]
    expected = {}
    for old, new in zip(*names, strict=True):
        expected[f"model.{old}"] = f"model.{new}"
        expected |= {f"optim.state.{old}.{slot}": f"optim.state.{new}.{slot}" for slot in SLOTS}
    if report.rename != expected:
        raise AssertionError("The rename that was found is wrong.")
    return seconds


def _torch_planning(folder: Path, keys: int) -> float:
    from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader

    target, planner = training_state(keys, SAVED, "cpu"), DefaultLoadPlanner()
    started = time.process_time()
    planner.set_up_planner(target, FileSystemReader(folder).read_metadata())
    planner.create_local_plan()
    return time.process_time() - started


def run(work: Path, scale: float) -> list[Result]:
    large = max(400, int(KEYS * scale))
    folders = {keys: work / f"preflight-{keys}" for keys in (large // GROWTH, large)}
    for keys, folder in folders.items():
        measure(_save, folder, keys)
    baseline = measure(_torch_planning, folders[large], large, imports=IMPORTS).value
    results = []
    for case, parameter in TARGETS.items():
        few, many = (
            measure(_preflight, folder, keys, parameter, imports=IMPORTS).value
            for keys, folder in folders.items()
        )
        results += [
            Result(
                f"open and preflight of {large:,} keys ({case}) over torch's planning",
                many / baseline,
                "×",
                f"{many:.2f} s of CPU; torch plans a matching target in {baseline:.2f} s",
                at_most=5,
            ),
            Result(
                f"preflight's cost per key at {GROWTH} times the keys ({case})",
                many / few / GROWTH,
                "×",
                f"{few:.2f} s of CPU for {large // GROWTH:,} keys, {many:.2f} s for {large:,}",
                at_most=1.5,
            ),
        ]
    return results
