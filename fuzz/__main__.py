"""Fuzz one parser: python -m fuzz TARGET [libFuzzer options]. It needs `pip install atheris`.

An input that fails is written to tests/data/fuzz/TARGET/, where the tests replay it.
"""

import random
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import atheris

from fuzz.mutations import with_another_value

CAPS = ["-max_total_time=60", "-timeout=10", "-rss_limit_mb=2048", "-max_len=32768", "-seed=1"]


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    rng = random.Random(seed)
    changed = with_another_value(data, rng) if rng.random() < 0.7 else None
    return changed[:max_size] if changed else atheris.Mutate(data, max_size)


def main() -> None:
    import_module("torch")  # first, so that its import is not taken for a slow input
    with atheris.instrument_imports(include=["dcp_inspect"]):
        from fuzz.targets import DATA, TARGETS

        for module in ("checkpoint", "check.report"):
            import_module(f"dcp_inspect.{module}")
    # The smallest metadata takes the fast path too.
    import_module("dcp_inspect.formats.pickle.runs").PATIENCE = 0
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    name, *options = sys.argv[1:]
    failures = DATA / "fuzz" / name
    failures.mkdir(parents=True, exist_ok=True)
    # Kept between runs, so that each goes on from the coverage of the last.
    inputs = Path(tempfile.gettempdir()) / "dcp_inspect_fuzz" / name
    inputs.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(TARGETS[name].seeds()):
        (inputs / f"seed-{number}").write_bytes(seed)
    arguments = [sys.argv[0], str(inputs), f"-artifact_prefix={failures}/", *CAPS, *options]
    atheris.Setup(arguments, TARGETS[name].__call__, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
