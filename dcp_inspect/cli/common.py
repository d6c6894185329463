"""What the commands share: arguments, opening, JSON and exit statuses.

Commands reach the library as `di.name`, which is imported on first use, so each starts quickly.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import dcp_inspect as di
from dcp_inspect.wording import printable

FINE, FAULTS_FOUND, COULD_NOT_RUN = 0, 1, 2
SAMPLE = "sample"  # as a path, it means the checkpoint that comes with the package
Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], int], help: str
) -> argparse.ArgumentParser:
    """A command that reads checkpoints."""
    parser = commands.add_parser(name, help=help, description=help)
    parser.set_defaults(run=run, mesh=None)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--storage-options", type=_json_object, metavar="JSON", help="options for an fsspec URL"
    )
    return parser


def flags_of(parser: argparse.ArgumentParser) -> Mapping[str, argparse.Action]:
    """argparse has no public way to list them."""
    return parser._option_string_actions


def add_path(parser: argparse.ArgumentParser, mesh: bool = False) -> None:
    parser.add_argument("path", help="a checkpoint's folder or URL, or 'sample' to try the tool")
    if mesh:
        parser.add_argument("--mesh", help="the mesh that saved it, if known: dp=2,tp=4 or 2x4")


def add_keys(parser: argparse.ArgumentParser) -> None:
    add_list(parser, "--keys", "GLOB", "only the keys that match")


def add_list(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str) -> None:
    parser.add_argument(flag, action="extend", nargs="+", metavar=metavar, help=help)


def opened(args: argparse.Namespace, path: str | None = None) -> di.Checkpoint:
    """The command's own checkpoint, which --mesh describes, or another at `path`."""
    mesh = None
    if path is None:
        path, mesh = args.path, args.mesh
    if path == SAMPLE and not os.path.lexists(path):
        return di.sample(mesh=mesh)
    return di.open(path, mesh, args.storage_options)


def exit_status(is_fine: bool) -> int:
    return FINE if is_fine else FAULTS_FOUND


def print_result(result: Any, args: argparse.Namespace) -> None:
    if args.json:
        print_json(result.to_dict())
    else:
        print(result)


def print_remark(message: object) -> None:
    print(f"dcp-inspect: {printable(message)}", file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(json_data(value), indent=2, allow_nan=False))


def json_data(value: Any) -> Any:
    """JSON data. A frame is a list of rows; NaN and infinities are "nan", "inf" and "-inf"."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        converted = {}
        for key, part in value.items():
            converted[key if isinstance(key, str) else repr(key)] = json_data(part)
        return converted
    if isinstance(value, list | tuple):
        return [json_data(part) for part in value]
    # These go by a method's name, so that neither pandas nor torch is imported.
    kind = type(value)
    if hasattr(kind, "itertuples"):  # a frame
        return json_data(value.to_dict("records"))
    if hasattr(kind, "tolist"):  # a tensor, an array or one of numpy's numbers
        return json_data(value.tolist())
    return None if kind.__name__ in ("NAType", "NaTType") else repr(value)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        # argparse would repeat the text, which may hold credentials.
        raise argparse.ArgumentTypeError("""it must be a JSON object, such as '{"anon": true}'""")
    return value
