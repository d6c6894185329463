"""The command that opens the tutorials in JupyterLab: lab."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from dcp_inspect.cli.common import FINE, Commands
from dcp_inspect.errors import UsageError

_TOUR = "01_tour.ipynb"


def register(commands: Commands) -> None:
    about = "copy the tutorials into a folder, and open the tour in JupyterLab"
    parser = commands.add_parser("lab", help=about, description=about)
    parser.set_defaults(run=_lab, passed_on=[])
    parser.add_argument("folder", nargs="?", default="dcp_inspect_tutorials", type=Path)
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.epilog = "Other options, such as --port=8890 or --no-browser, go to JupyterLab."


def _lab(args: argparse.Namespace) -> int:
    if not args.copy_only and find_spec("jupyterlab") is None:
        raise UsageError("JupyterLab is not installed here. Run `pip install jupyterlab`.")
    folder = args.folder.expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for notebook in _tutorials():
        if not (folder / notebook.name).exists():  # never overwrite the user's edits
            shutil.copyfile(notebook, folder / notebook.name)
    print(f"The tutorials are in {folder}", flush=True)
    if args.copy_only:
        return FINE
    # The kernel must be this Python, also where its environment has not been activated.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    options = [f"--LabApp.default_url=/lab/tree/{_TOUR}", *as_root, *args.passed_on]
    os.chdir(folder)
    command = [sys.executable, "-m", "jupyterlab", *options]
    return os.execve(sys.executable, command, {**os.environ, "PATH": path})


def _tutorials() -> list[Path]:
    package = Path(__file__).parents[1]
    in_wheel, in_checkout = package / "notebooks", package.parent / "notebooks"
    return sorted((in_wheel if in_wheel.is_dir() else in_checkout).glob("*.ipynb"))
