"""The `dcp-inspect` command. Exit status 0: fine; 1: faults or differences; 2: could not run."""

from __future__ import annotations

import argparse
import io
import os
import sys
import traceback
from collections.abc import Sequence

from dcp_inspect import __version__
from dcp_inspect.cli import browse, compare, diagnose, export, lab, report, runs
from dcp_inspect.cli.common import COULD_NOT_RUN, print_json, print_remark
from dcp_inspect.cli.flags import in_flags
from dcp_inspect.errors import CheckpointError
from dcp_inspect.wording import SPELLING


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dcp-inspect",
        description="Look inside a PyTorch Distributed Checkpoint.",
        epilog="Exit status: 0 fine, 1 faults or differences found, 2 could not run.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for module in (browse, diagnose, compare, runs, export, report, lab):
        module.register(commands)
    args, others = parser.parse_known_args(argv)
    if others and not hasattr(args, "passed_on"):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    args.passed_on = others
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    running = commands.choices[args.command]
    spelling = SPELLING.set(lambda text: in_flags(text, commands.choices, running))
    try:
        status = int(args.run(args))
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return COULD_NOT_RUN
    except (CheckpointError, OSError) as error:
        print_remark(error)
        if getattr(args, "json", False):
            print_json({"error": str(error)})
        return COULD_NOT_RUN
    except KeyboardInterrupt:
        return 130
    except Exception:  # Python's own status, 1, would tell a job script that faults were found
        traceback.print_exc()
        return COULD_NOT_RUN
    finally:
        SPELLING.reset(spelling)
    return status
