"""The commands that read values: stats and diff."""

from __future__ import annotations

import argparse

import dcp_inspect as di
from dcp_inspect.cli.common import (
    COULD_NOT_RUN,
    FINE,
    Commands,
    add_command,
    add_keys,
    add_path,
    exit_status,
    opened,
    print_result,
)
from dcp_inspect.cli.renaming import add_renaming, renaming


def register(commands: Commands) -> None:
    stats = add_command(commands, "stats", _stats, "value statistics, and where NaN and Inf are")
    add_path(stats)
    add_keys(stats)
    stats.add_argument("--by", choices=("tensor", "shard"), default="tensor", help="what a row is")

    diff = add_command(commands, "diff", _diff, "compare two checkpoints of any layouts")
    diff.add_argument("a", help="the first checkpoint's folder or URL")
    diff.add_argument("b", help="the second one's")
    add_keys(diff)
    diff.add_argument("--rtol", type=float, default=0.0, help="tolerance relative to b's value")
    diff.add_argument("--atol", type=float, default=0.0, help="absolute tolerance")
    add_renaming(diff)
    diff.add_argument("--metadata-only", action="store_true", help="compare no values")
    diff.add_argument("--ignore-dtype", action="store_true", help="compare only the values")


def _stats(args: argparse.Namespace) -> int:
    report = opened(args).stats_report(args.keys, args.by)
    print_result(report, args)
    return exit_status(report.ok)


def _diff(args: argparse.Namespace) -> int:
    first = opened(args, args.a)
    result = di.diff(
        first,
        opened(args, args.b),
        args.rtol,
        args.atol,
        keys=args.keys,
        rename=renaming(args, first.keys()),
        metadata_only=args.metadata_only,
        check_dtype=not args.ignore_dtype,
    )
    print_result(result, args)
    if result.equal is None:  # no difference was seen, but some values were not compared
        return FINE if args.metadata_only else COULD_NOT_RUN
    return exit_status(result.equal)
