"""export."""

from __future__ import annotations

import argparse
import json
import warnings
from collections.abc import Sequence
from pathlib import Path

from dcp_inspect.cli.common import (
    FAULTS_FOUND,
    FINE,
    Commands,
    add_command,
    add_keys,
    add_path,
    opened,
    print_json,
)
from dcp_inspect.errors import UsageError
from dcp_inspect.wording import near_names, quoted, some


def register(commands: Commands) -> None:
    parser = add_command(commands, "export", _export, "write a copy as safetensors, torch or DCP")
    add_path(parser)
    add = parser.add_argument
    add("dest", help="a new file or folder; safetensors is one file if it ends in .safetensors")
    add("--format", choices=("safetensors", "torch", "dcp"), default="safetensors")
    add_keys(parser)
    add("--exclude", action="extend", nargs="+", metavar="GLOB", help="leave out these keys")
    add("--strip-prefix", metavar="TEXT", help="take this off the start of each key that has it")
    add(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="rename the key OLD or, if there is none, replace the text OLD in every key",
    )
    add("--rename-file", metavar="FILE", help="a JSON object from keys to new keys")
    add("--dtype", help="cast floating tensors, as in bfloat16")
    add("--salvage", action="store_true", help="export what is intact; exit 1 if anything is not")
    add("--rank", type=int, help="whose copy to take where a rank-local save's copies differ")
    add("--max-shard-size", metavar="SIZE", help="of each file in a safetensors folder (5GB)")
    add("--mesh", dest="target_mesh", metavar="MESH", help="pre-shard DCP for it: dp=2,tp=4")
    add(
        "--placements",
        action="append",
        metavar="[GLOB=]LIST",
        help="for --mesh, as in 'Shard(0),Replicate()' or '*.wo.*=Shard(0),Shard(1)'",
    )
    add(
        "--no-weights-only",
        dest="weights_only",
        action="store_false",
        help="in the torch format, keep objects that need torch.load(weights_only=False)",
    )
    add("--sync", action="store_true", help="wait for the disk, so that a power cut loses nothing")


def _export(args: argparse.Namespace) -> int:
    checkpoint = opened(args)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The cast to")  # the report says it
        report = checkpoint.export(
            args.dest,
            args.format,
            args.keys,
            _rename(args, checkpoint.keys()),
            args.dtype,
            exclude=args.exclude,
            salvage=args.salvage,
            rank=args.rank,
            max_shard_size=args.max_shard_size,
            mesh=args.target_mesh,
            placements=dict(map(_placement_rule, args.placements)) if args.placements else None,
            weights_only=args.weights_only,
            sync=args.sync,
        )
    if args.json:
        print_json(report.to_dict())
    else:
        print(report)
    return FINE if report.complete else FAULTS_FOUND


def _rename(args: argparse.Namespace, keys: Sequence[str]) -> dict[str, str]:
    """The file, then each --rename, then --strip-prefix: each works on the result of the last."""
    names = {key: key for key in keys} | (_read_names(args.rename_file) if args.rename_file else {})
    for rule in args.rename:
        old, equals, new = rule.partition("=")
        if not old or not equals:
            raise UsageError(f"--rename takes OLD=NEW, and not {quoted(rule)}.")
        if old in names.values():
            changed = {key: new if name == old else name for key, name in names.items()}
        else:
            changed = {key: name.replace(old, new) for key, name in names.items()}
        names = _require_change(names, changed, old) if old != new else names
    if prefix := args.strip_prefix:
        # "model" means "model.", and not the start of "model_ema".
        dotted = any(name.startswith(f"{prefix}.") for name in names.values())
        start = f"{prefix}." if dotted else prefix
        changed = {key: name.removeprefix(start) for key, name in names.items()}
        names = _require_change(names, changed, prefix)
    return names


def _require_change(names: dict[str, str], changed: dict[str, str], text: str) -> dict[str, str]:
    if changed == names:
        near = near_names(text, names.values()) or list(names.values())
        raise UsageError(f"Renaming {quoted(text)} changes no key. There are {some(near, 3)}.")
    return changed


def _read_names(file: str) -> dict[str, str]:
    try:
        names = json.loads(Path(file).expanduser().read_bytes())
    except ValueError as error:
        raise UsageError(f"{quoted(file)} is not JSON: {error}.") from None
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise UsageError(f'{quoted(file)} must hold one object, as in {{"old.key": "new.key"}}.')
    return names


def _placement_rule(text: str) -> tuple[str, str]:
    pattern, equals, placements = text.partition("=")
    # The "=" of "Shard(dim=0)" follows no pattern.
    return (pattern.strip(), placements) if equals and "(" not in pattern else ("*", text)
