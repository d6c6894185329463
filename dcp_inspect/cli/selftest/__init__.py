"""The command that tries the package on this machine's devices: selftest.

`machine.py` finds the versions and devices, `trials.py` has what is tried, `running.py` turns each
trial into a result whatever happens, and this module prints them.
"""

from __future__ import annotations

import argparse
import textwrap
import time
from collections import Counter
from dataclasses import asdict

from dcp_inspect.cli.common import (
    COULD_NOT_RUN,
    FAULTS_FOUND,
    FINE,
    Commands,
    add_list,
    print_json,
)
from dcp_inspect.cli.selftest.running import Result, Trial, run_trial
from dcp_inspect.errors import UsageError
from dcp_inspect.wording import quoted

_DEFAULT_SECONDS = 300.0
_MOST_SECONDS = 86400.0


def register(commands: Commands) -> None:
    about = "save, load and resume on this machine's GPUs or CPU, and print a report to share"
    parser = commands.add_parser("selftest", help=about, description=about)
    parser.set_defaults(run=_selftest)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--device",
        choices=("auto", "cuda", "cpu"),
        default="auto",
        help="by default the GPUs if there are any, which ranks share if there are too few",
    )
    add_list(parser, "--only", "NAME", "run only the lines of these names")
    parser.add_argument(
        "--timeout",
        type=float,
        default=_DEFAULT_SECONDS,
        metavar="SECONDS",
        help=f"after which a line has failed (default: {_DEFAULT_SECONDS:.0f})",
    )


def _selftest(args: argparse.Namespace) -> int:
    # These import torch, which the other commands do without.
    from dcp_inspect.cli.selftest.machine import find_machine
    from dcp_inspect.cli.selftest.trials import trials_for

    if not 0 < args.timeout <= _MOST_SECONDS:
        raise UsageError(f"--timeout takes seconds, above 0 and up to {_MOST_SECONDS:,.0f}.")
    started = time.monotonic()
    machine = find_machine(args.device)
    trials = _chosen(trials_for(machine), args.only)
    if not args.json:
        print("dcp-inspect selftest")
        for name, value in machine.facts.items():
            print(f"  {name:<12} {value}")
        print(flush=True)

    results = []
    name_width = max(len(trial.name) for trial in trials)
    for trial in trials:
        result = run_trial(trial, args.timeout)
        results.append(result)
        if not args.json:
            print(_lines(result, name_width), flush=True)

    counts = Counter(result.status for result in results)
    status = _exit_status(counts["passed"], counts["failed"])
    if args.json:
        rows = [asdict(result) for result in results]
        print_json({"ok": status == FINE, "machine": machine.facts, "results": rows})
    else:
        print(
            f"\n{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped, "
            f"in {time.monotonic() - started:.0f} s"
        )
    return status


def _chosen(trials: list[Trial], names: list[str] | None) -> list[Trial]:
    if names is None:
        return trials
    known = list(dict.fromkeys(trial.name for trial in trials))
    for name in names:
        if name not in known:
            raise UsageError(f"--only takes some of {', '.join(known)}, and not {quoted(name)}.")
    return [trial for trial in trials if trial.name in names]


def _lines(result: Result, name_width: int) -> str:
    status = "FAILED" if result.status == "failed" else result.status
    seconds = "" if result.status == "skipped" else f"{result.seconds:.1f} s"
    line = f"{status:<7}  {result.name:<{name_width}}  {seconds:>7}  {result.summary}"
    if not result.details:
        return line
    return f"{line}\n{textwrap.indent(result.details, '    ')}"


def _exit_status(passed: int, failed: int) -> int:
    if failed:
        return FAULTS_FOUND
    return FINE if passed else COULD_NOT_RUN
