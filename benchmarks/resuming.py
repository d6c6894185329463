"""`di.resume` against a `dcp.load` with our storage reader, in a run of four steps."""

import time
import warnings
from pathlib import Path

from benchmarks.harness import Result, measure

IMPORTS = ("torch.distributed.checkpoint", "dcp_inspect.training.resuming.resume")
STEPS = 4
RUNS = 5


def run(work: Path, scale: float) -> list[Result]:
    cases = [(20, 2**24, True), (150, 2**21, True), (1250, 2**14, True), (20, 2**24, False)]
    results = []
    for number, (count, nbytes, is_sealed) in enumerate(cases):
        count = max(1, round(count * scale))
        arguments = (work / str(number), count, nbytes, is_sealed)
        load, resume = measure(_both, *arguments, imports=IMPORTS).value
        name = (
            f"resume against dcp.load with our reader, {count:,} weights of {nbytes:,} B with "
            f"AdamW's state, {'with' if is_sealed else 'without'} recorded statistics"
        )
        detail = f"{resume:.2f} s against {load:.2f} s"
        results.append(Result(name, resume / load, "x", detail, at_most=1.3 if is_sealed else None))
    return results


def saved_run(run_dir: Path, count: int, nbytes: int, is_sealed: bool) -> dict:
    """Returns the state of the last step."""
    import torch
    import torch.distributed.checkpoint as dcp

    import dcp_inspect as di

    warnings.filterwarnings("ignore", "torch.distributed is")
    width = nbytes // 4 // 64
    # In blocks, since load_state_dict takes quadratic time in the number of a module's children.
    layers = [torch.nn.Linear(64, width, bias=False) for _ in range(count)]
    blocks = [torch.nn.Sequential(*layers[at : at + 25]) for at in range(0, count, 25)]
    model = torch.nn.Sequential(*blocks)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optim": optimizer}
    for step in range(1, STEPS + 1):
        for parameter in model.parameters():
            parameter.grad = parameter.detach() * step
        optimizer.step()
        writer = di.SealingWriter if is_sealed else dcp.FileSystemWriter
        dcp.save(state, storage_writer=writer(run_dir / f"step-{step}", sync_files=False))
    optimizer.zero_grad()
    return state


def _both(run_dir: Path, count: int, nbytes: int, is_sealed: bool) -> tuple[float, float]:
    """The seconds of a load and of a resume: the quickest of some runs in turns."""
    import os
    import shutil

    import torch.distributed.checkpoint as dcp

    import dcp_inspect as di

    state = saved_run(run_dir, count, nbytes, is_sealed)
    os.sync()
    loads, resumes = [], []
    for _ in range(RUNS):
        started = time.perf_counter()
        dcp.load(state, storage_reader=di.open(run_dir / f"step-{STEPS}").storage_reader())
        loaded = time.perf_counter()
        found = di.resume(state, run_dir)
        resumes.append(time.perf_counter() - loaded)
        loads.append(loaded - started)
        assert found.step == STEPS, found.skipped
    shutil.rmtree(run_dir)
    return min(loads), min(resumes)
