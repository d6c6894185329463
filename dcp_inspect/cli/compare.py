"""stats and diff."""

from __future__ import annotations

import argparse

from dcp_inspect.cli.common import (
    COULD_NOT_RUN,
    FINE,
    Commands,
    add_command,
    add_keys,
    add_path,
    exit_status,
    opened,
    print_json,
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
    from dcp_inspect.compare.stats import review

    found = review(opened(args)._reader, args.keys, args.by)
    if args.json:
        print_json({"ok": found.ok, "faults": found.faults, "stats": found.rows})
    else:
        print(found.page.text())
    return exit_status(found.ok)


def _diff(args: argparse.Namespace) -> int:
    from dcp_inspect.checkpoint import diff

    first = opened(args, args.a)
    result = diff(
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
    if result.equal is None:
        return FINE if args.metadata_only else COULD_NOT_RUN
    return exit_status(result.equal)
