"""stats, diff and scan."""

from __future__ import annotations

import argparse
import sys

from dcp_inspect.cli.common import (
    COULD_NOT_RUN,
    FAULTS_FOUND,
    FINE,
    Commands,
    add_command,
    add_keys,
    add_path,
    opened,
    print_json,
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

    scan = add_command(commands, "scan", _scan, "list a run's checkpoints, with their health")
    scan.add_argument("path", help="the folder or URL that a run saves into")
    scan.add_argument("--deep", action="store_true", help="also verify every item's CRC")
    scan.add_argument(
        "--keys", action="extend", nargs="+", metavar="GLOB", help="follow these tensors' values"
    )
    scan.add_argument(
        "--stats",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="which to follow: norm, nan, ...",
    )
    scan.add_argument(
        "--newest", action="store_true", help="print only the path of the newest sound step"
    )


def _stats(args: argparse.Namespace) -> int:
    from dcp_inspect.compare.stats import review

    found = review(opened(args)._reader, args.keys, args.by)
    if args.json:
        print_json({"ok": found.ok, "faults": found.faults, "stats": found.rows})
    else:
        print(found.page.text())
    return FINE if found.ok else FAULTS_FOUND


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
    if args.json:
        print_json(result.to_dict())
    else:
        print(result)
    if result.equal is None:
        return FINE if args.metadata_only else COULD_NOT_RUN
    return FINE if result.equal else FAULTS_FOUND


def _scan(args: argparse.Namespace) -> int:
    from dcp_inspect.checkpoint import scan

    if args.newest:
        return _newest(args)
    found = scan(
        args.path,
        deep=args.deep,
        keys=args.keys,
        stats=args.stats,
        storage_options=args.storage_options,
    )
    ok = bool(found["ok"].all())
    if args.json:
        times = found["modified"].map(lambda time: time.isoformat(), na_action="ignore")
        verdict = {"ok": ok, "newest_sound": found.newest_sound}
        tables = {"checkpoints": found.assign(modified=times), "findings": found.findings}
        bounds = {"checked": found.checked, "not_checked": found.not_checked}
        print_json({**verdict, **tables, "stats": found.stats, **bounds})
    else:
        print(found._page(len(found)).text())
    return FINE if ok else FAULTS_FOUND


def _newest(args: argparse.Namespace) -> int:
    from dcp_inspect.runs.scan import newest_sound
    from dcp_inspect.storage.paths import store_at

    root = store_at(args.path, args.storage_options)
    path = newest_sound(root, args.deep, args.keys, args.stats)
    if args.json:
        print_json({"newest_sound": path})
    elif path is None:
        print(f"dcp-inspect: No step in {root.quoted()} is sound.", file=sys.stderr)
    else:
        print(path)
    return FAULTS_FOUND if path is None else FINE
