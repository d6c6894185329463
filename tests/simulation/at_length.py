"""Many random jobs against real ranks, which takes minutes: python -m tests.simulation.at_length 20

The tests make the same three comparisons on a few jobs.
"""

import sys
import tempfile
from functools import partial
from math import prod
from pathlib import Path

import dcp_inspect as di
from tests.simulation import jobs


def against_real_saves(count, folder):
    chosen = [jobs.Job.random(seed) for seed in range(count)]
    for size in sorted({prod(job.mesh.values()) for job in chosen}):
        alike = [job for job in chosen if prod(job.mesh.values()) == size]
        di.launch(jobs.save_each, size, args=(alike, folder / str(size)), device="cpu")
        for number, job in enumerate(alike):
            simulated, saved = di.simulate(job, job.mesh), di.open(folder / f"{size}/{number}")
            wrong = jobs.differences(simulated.checkpoint, saved)
            wrong += [] if simulated.ok and saved.preflight(simulated).ok else ["false alarm"]
            yield "save", wrong, job


def against_every_rank(count):
    for seed in range(count):
        job = jobs.Job.random(seed, jobs.LARGE_MESHES)
        derived, run = di.simulate(job, job.mesh), di.simulate(job, job.mesh, every_rank=True)
        wrong = jobs.differences(derived.checkpoint, run.checkpoint)
        wrong += [] if derived.findings.equals(run.findings) else ["findings"]
        yield f"derived from {derived.ranks.was_run.sum()}", wrong, job


def _load_all(cases):
    return [jobs.loads_wrongly(*case) for case in cases]


def against_real_loads(count, folder):
    cases = []
    for rows in range(7, 7 + 2 * count, 2):  # which neither size of "tp" divides
        path = jobs.saved_layer(rows, folder)
        cases += [({"dp": 4, "tp": 2}, rows, path), ({"dp": 2, "tp": 4}, rows, path)]
    by_rank = di.launch(_load_all, 8, args=(cases,), device="cpu")
    for number, (sizes, rows, path) in enumerate(cases):
        real = tuple(rank for rank in range(8) if by_rank[rank][number])
        job = di.simulate(partial(jobs.counting_layer, rows, 2), sizes)
        predicted = di.open(path).preflight(job).failing_ranks
        yield "load", [] if predicted == real else [predicted], f"{rows} rows on {sizes}: {real}"


def main(count):
    mismatches = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for results in (
            against_real_saves(count, folder / "saves"),
            against_real_loads(count, folder / "loads"),
            against_every_rank(count // 3),
        ):
            for kind, wrong, job in results:
                mismatches += bool(wrong)
                print(kind, wrong or "agrees", job, flush=True)
    return mismatches


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])) > 0)
