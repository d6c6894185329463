"""The command that writes one HTML page about a checkpoint: report."""

from __future__ import annotations

import argparse

from dcp_inspect.cli.common import (
    Commands,
    add_command,
    add_path,
    exit_status,
    opened,
    print_json,
)
from dcp_inspect.errors import UsageError
from dcp_inspect.wording import printable

_DEFAULT_PAGE = "report.html"


def register(commands: Commands) -> None:
    report = add_command(commands, "report", _report, "write one HTML page with the mesh viewer")
    add_path(report, mesh=True)
    report.add_argument("page", nargs="?", help=f"the file to write (default: {_DEFAULT_PAGE})")
    report.add_argument("-o", "--output", metavar="PAGE", help="the same, as an option")
    report.add_argument("--key", help="the key that the viewer opens on")
    report.add_argument("--deep", action="store_true", help="verify every item and its checksum")
    report.add_argument(
        "--values", action="store_true", help="look for NaN, and add objects' values"
    )
    report.add_argument("--against", metavar="PATH", help="a checkpoint to show differences from")


def _report(args: argparse.Namespace) -> int:
    if args.page is not None and args.output is not None:
        raise UsageError("Name the page once: after the checkpoint, or with --output.")
    page = args.page if args.output is None else args.output
    if page is None:
        page = _DEFAULT_PAGE
    checkpoint = opened(args)
    against = None if args.against is None else opened(args, args.against)
    report = checkpoint.write_report(
        page, key=args.key, deep=args.deep, values=args.values, against=against
    )
    if args.json:
        print_json(report.to_dict())
    else:
        verdict = "" if report.ok else f"{report.verdict}\n"
        print(f"{verdict}Wrote {printable(page)}")
    return exit_status(report.ok)
