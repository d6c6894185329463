"""The commands that look at all the checkpoints of a run: scan and history."""

from __future__ import annotations

import argparse

import dcp_inspect as di
from dcp_inspect.cli.common import (
    Commands,
    add_command,
    add_keys,
    add_list,
    exit_status,
    print_json,
    print_remark,
)
from dcp_inspect.errors import UsageError
from dcp_inspect.wording import quoted

_RUN = "the folder or URL that a run saves into"
_EXCLUDE = "keys that training does not need, so that they cannot make a step unsound"


def register(commands: Commands) -> None:
    scan = add_command(commands, "scan", _scan, "list a run's checkpoints, with their health")
    scan.add_argument("path", help=_RUN)
    scan.add_argument("--deep", action="store_true", help="verify the CRCs of older steps too")
    scan.add_argument(
        "--strict", action="store_true", help="judge every step in full, not just the newest"
    )
    add_list(scan, "--keys", "GLOB", "follow these tensors' values")
    add_list(scan, "--exclude", "GLOB", _EXCLUDE)
    add_list(scan, "--stats", "NAME", "which to follow: norm, nan, ...")
    scan.add_argument(
        "--newest", action="store_true", help="print only the path of the newest sound step"
    )
    scan.add_argument(
        "--allow-empty",
        action="store_true",
        help="with --newest: print nothing and exit with 0 if the run has not saved yet",
    )

    history = add_command(commands, "history", _history, "what moved over a run, and what first")
    history.add_argument("path", help=_RUN)
    add_keys(history)
    add_list(history, "--exclude", "GLOB", _EXCLUDE)
    history.add_argument("--html", metavar="FILE", help="also write the clickable heat map here")


def _scan(args: argparse.Namespace) -> int:
    if args.newest:
        return _newest(args)
    if args.allow_empty:
        raise UsageError("--allow-empty goes with --newest.")
    found = di.scan(
        args.path,
        deep=args.deep,
        strict=args.strict,
        keys=args.keys,
        stats=args.stats,
        exclude=args.exclude,
        storage_options=args.storage_options,
    )
    ok = not (found.findings["severity"] == "error").any()
    if args.json:
        times = found["modified"].map(lambda time: time.isoformat(), na_action="ignore")
        verdict = {"ok": ok, "newest_sound": found.newest_sound, "skipped": found.skipped}
        tables = {"checkpoints": found.assign(modified=times), "findings": found.findings}
        bounds = {"checked": found.checked, "not_checked": found.not_checked}
        print_json({**verdict, **tables, "stats": found.stats, **bounds})
    else:
        print(found.to_text())
    return exit_status(ok)


def _newest(args: argparse.Namespace) -> int:
    if args.stats:
        raise UsageError("--stats adds columns to the table, and --newest prints no table.")
    if args.strict or args.deep:  # no error, which would stop a job from starting
        print_remark("--newest always reads its answer in full. It needs no --strict or --deep.")
    found = di.newest_sound(
        args.path,
        keys=args.keys,
        exclude=args.exclude,
        allow_empty=args.allow_empty,
        storage_options=args.storage_options,
    )
    remarks = [f"Skipped {quoted(name)}: {why}" for name, why in found.skipped]
    remarks += [f"Warning for {quoted(name)}: {why}" for name, why in found.warnings]
    if found.is_empty:
        remarks.append("This run has saved nothing yet.")
    elif found.path is None:
        remarks.append("No step of this run is sound.")
    for remark in remarks:
        print_remark(remark)
    if args.json:
        skipped = [{"name": name, "detail": why} for name, why in found.skipped]
        warnings = [{"name": name, "detail": why} for name, why in found.warnings]
        print_json({"newest_sound": found.path, "skipped": skipped, "warnings": warnings})
    elif found.path is not None:
        print(found.path)
    return exit_status(found.path is not None or found.is_empty)


def _history(args: argparse.Namespace) -> int:
    found = di.history(
        args.path, args.keys, exclude=args.exclude, storage_options=args.storage_options
    )
    if args.json:
        names = ("anomalies", "steps", "tensors", "scalars", "not_checked")
        print_json({name: getattr(found, name) for name in names})
    else:
        print(found)
    if args.html:
        found.to_html(args.html)
    is_faultless = found.steps["status"].isin(["ok", "unsupported"]).all()
    return exit_status(bool(is_faultless) and found.anomalies.empty)
