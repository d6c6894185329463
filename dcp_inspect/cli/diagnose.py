"""The commands that look for damage: check and seal."""

from __future__ import annotations

import argparse
from typing import Any

import dcp_inspect as di
from dcp_inspect.cli.common import (
    COULD_NOT_RUN,
    Commands,
    add_command,
    add_path,
    exit_status,
    opened,
    print_json,
    print_remark,
    print_result,
)
from dcp_inspect.errors import CheckpointError, DamageError
from dcp_inspect.wording import printable


def register(commands: Commands) -> None:
    check = add_command(commands, "check", _check, "find damage, and say what is lost")
    check.add_argument(
        "paths", nargs="+", metavar="path", help="checkpoints' folders or URLs, or 'sample'"
    )
    check.add_argument("--deep", action="store_true", help="read every item, and verify its CRC")
    check.add_argument("--strict", action="store_true", help="exit with 1 for warnings too")

    seal = add_command(commands, "seal", _seal, "check deeply, then record checksums in a sidecar")
    add_path(seal)
    seal.add_argument(
        "--overwrite", action="store_true", help="replace a seal that the files do not match"
    )


def _check(args: argparse.Namespace) -> int:
    if len(args.paths) > 1:
        return _check_several(args)
    report = _report_on(args.paths[0], args)
    print_result(report, args)
    return _status(report, args.strict)


def _check_several(args: argparse.Namespace) -> int:
    statuses = []
    rows: list[dict[str, Any]] = []
    for path in args.paths:
        try:
            report = _report_on(path, args)
        except CheckpointError as error:  # the other paths are still worth checking
            print_remark(error)
            statuses.append(COULD_NOT_RUN)
            rows.append({"path": path, "ok": False, "error": str(error)})
            continue
        statuses.append(_status(report, args.strict))
        if args.json:
            rows.append({"path": path, **report.to_dict()})
        else:
            print(f"==> {printable(path)}\n{report}\n", flush=True)
    if args.json:
        print_json(rows)
    return max(statuses)


def _seal(args: argparse.Namespace) -> int:
    report = _report_on(args.path, args)
    print_result(report, args)
    return exit_status(report.ok)


def _report_on(path: str, args: argparse.Namespace) -> di.CheckReport:
    """Damage that stops `open` is a finding like any other, and no failure to run."""
    try:
        checkpoint = opened(args, path)
    except DamageError as error:
        return di.CheckReport.from_error(error, path, args.storage_options)
    if args.command == "seal":
        return checkpoint.seal(overwrite=args.overwrite, raise_on_damage=False)
    return checkpoint.check(args.deep)


def _status(report: di.CheckReport, strict: bool) -> int:
    has_warnings = strict and (report.findings["severity"] == "warning").any()
    return exit_status(report.ok and not has_warnings)
