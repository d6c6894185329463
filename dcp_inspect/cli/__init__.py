"""The `dcp-inspect` command, a thin layer over the public API.

`main` finds the command in the words that were typed (`parsing.py`), and runs it while messages
name flags (`spelling.py`). Each other module defines a few commands, or flags that they share.
"""

from __future__ import annotations

import io
import os
import sys
import traceback
from collections.abc import Sequence

from dcp_inspect import mention
from dcp_inspect.cli.common import COULD_NOT_RUN, print_json, print_remark
from dcp_inspect.cli.parsing import CommandLine
from dcp_inspect.cli.spelling import FlagSpelling
from dcp_inspect.errors import CheckpointError

_INTERRUPTED = 130  # as a shell reports Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Gives the exit status. 0: fine; 1: faults or differences; 2: could not run."""
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(words)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return COULD_NOT_RUN
    except (CheckpointError, OSError) as error:
        print_remark(error)
        if "--json" in words:
            print_json({"error": str(error)})
        return COULD_NOT_RUN
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception:  # Python's own status, 1, would tell a job script that faults were found
        traceback.print_exc()
        return COULD_NOT_RUN
    return status


def _run(words: list[str]) -> int:
    command_line = CommandLine()
    if not words:
        command_line.parser.print_help(sys.stderr)
        return COULD_NOT_RUN
    args = command_line.parse(words)
    with mention.spelled_by(FlagSpelling(command_line.commands, args)):
        return int(args.run(args))
