"""check and seal."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from dcp_inspect.cli.common import (
    FAULTS_FOUND,
    FINE,
    Commands,
    add_command,
    add_path,
    opened,
    print_json,
)
from dcp_inspect.errors import DamageError

if TYPE_CHECKING:
    from dcp_inspect.checkpoint import Checkpoint
    from dcp_inspect.display.report import Report


def register(commands: Commands) -> None:
    check = add_command(commands, "check", _check, "find damage, and say what is lost")
    add_path(check)
    check.add_argument("--deep", action="store_true", help="read every item, and verify its CRC")
    check.add_argument("--strict", action="store_true", help="exit with 1 for warnings too")

    seal = add_command(commands, "seal", _seal, "check deeply, then record checksums in a sidecar")
    add_path(seal)
    seal.add_argument(
        "--overwrite", action="store_true", help="replace a seal that the files do not match"
    )
    seal.set_defaults(strict=False)


def _check(args: argparse.Namespace) -> int:
    return _report(args, lambda checkpoint: checkpoint.check(args.deep))


def _seal(args: argparse.Namespace) -> int:
    from dcp_inspect.check.report import seal_if_sound

    return _report(args, lambda c: seal_if_sound(c._reader, args.overwrite, None))


def _report(args: argparse.Namespace, job: Callable[[Checkpoint], Report]) -> int:
    from dcp_inspect.check.report import unopened
    from dcp_inspect.storage.paths import store_at

    report: Report
    try:
        checkpoint = opened(args)
    except DamageError as error:
        report = unopened(error, store_at(args.path, args.storage_options).label)
    else:
        report = job(checkpoint)
    if args.json:
        print_json(report.to_dict())
    else:
        print(report)
    warned = args.strict and report._outcome.count("warning")
    return FINE if report.ok and not warned else FAULTS_FOUND
