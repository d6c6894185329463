"""check and seal."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from dcp_inspect.checkpoint import Checkpoint
    from dcp_inspect.display.report import Report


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
    seal.set_defaults(strict=False)


def _check(args: argparse.Namespace) -> int:
    def job(checkpoint: Checkpoint) -> Report:
        return checkpoint.check(args.deep)

    if len(args.paths) == 1:
        return _report(args, args.paths[0], job)
    statuses, found = [], list[dict[str, Any]]()
    for path in args.paths:
        try:
            report = _judged(args, path, job)
        except CheckpointError as error:  # the other paths are still worth checking
            print_remark(error)
            statuses.append(COULD_NOT_RUN)
            found.append({"path": path, "ok": False, "error": str(error)})
            continue
        statuses.append(_status(args, report))
        if args.json:
            found.append({"path": path, **report.to_dict()})
        else:
            print(f"==> {printable(path)}\n{report}\n", flush=True)
    if args.json:
        print_json(found)
    return max(statuses)


def _seal(args: argparse.Namespace) -> int:
    from dcp_inspect.check.report import seal_if_sound

    return _report(args, args.path, lambda c: seal_if_sound(c._reader, args.overwrite, None))


def _report(args: argparse.Namespace, path: str, job: Callable[[Checkpoint], Report]) -> int:
    report = _judged(args, path, job)
    print_result(report, args)
    return _status(args, report)


def _judged(args: argparse.Namespace, path: str, job: Callable[[Checkpoint], Report]) -> Report:
    from dcp_inspect.check.report import unopened
    from dcp_inspect.storage.paths import store_at

    try:
        checkpoint = opened(args, path)
    except DamageError as error:
        return unopened(error, store_at(path, args.storage_options).label)
    return job(checkpoint)


def _status(args: argparse.Namespace, report: Report) -> int:
    warned = args.strict and report._outcome.count("warning")
    return exit_status(report.ok and not warned)
