"""The commands that write a checkpoint: export and recover."""

from __future__ import annotations

import argparse
import warnings
from dataclasses import fields

import dcp_inspect as di
from dcp_inspect.cli.common import (
    Commands,
    add_command,
    add_keys,
    add_list,
    add_path,
    exit_status,
    opened,
    print_result,
)
from dcp_inspect.cli.renaming import add_renaming, renaming
from dcp_inspect.cli.setting import replacements
from dcp_inspect.export.options import FORMATS, ExportOptions, default_format

_ALLOW_CODE = "keep objects that run commands or touch files when torch loads them"


def register(commands: Commands) -> None:
    parser = add_command(commands, "export", _export, "write a copy as safetensors, torch or DCP")
    add_path(parser)
    add = parser.add_argument
    add("dest", help="a new file, folder or URL; safetensors is one file if so named")
    add(
        "--format",
        choices=FORMATS,
        help="by default torch for .pt, .pth and .ckpt, else safetensors",
    )
    add_keys(parser)
    add_list(parser, "--exclude", "GLOB", "leave out these keys")
    add_renaming(parser)
    add("--like", metavar="BASE", help="a Hugging Face model's folder, for from_pretrained")
    add(
        "--set",
        action="append",
        metavar="KEY=VALUE",
        help="change a plain value or a scalar tensor, as in 'optim.param_groups.*.lr=1e-5'",
    )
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
    add("--allow-code", action="store_true", help=_ALLOW_CODE)
    add(
        "--sync",
        action=argparse.BooleanOptionalAction,
        help="wait for the disk, so that a power cut loses nothing (the default)",
    )

    about = "rebuild a save that died before its metadata was written"
    parser = add_command(commands, "recover", _recover, about)
    add = parser.add_argument
    add("path", help="the folder or URL with its data files")
    add("dest", help="a new folder or URL, for a DCP checkpoint of all that can be recovered")
    add("--like", metavar="STEP", help="another save of the job; by default the nearest sound one")
    add("--allow-code", action="store_true", help=_ALLOW_CODE)
    add(
        "--keep-unproven",
        action="store_true",
        help="also keep unproven keys; safe if the code did not change between the saves",
    )


def _export(args: argparse.Namespace) -> int:
    from dcp_inspect.export.run import CastOverflowWarning

    checkpoint = opened(args)
    # A flag has the name of its option. One that is not given leaves the library's default.
    options = {}
    for field in fields(ExportOptions):
        value = getattr(args, field.name, None)
        if value is not None:
            options[field.name] = value
    options["rename"] = renaming(args, checkpoint.keys())
    options["mesh"] = args.target_mesh
    if args.placements:
        options["placements"] = dict(map(_placement_rule, args.placements))
    if args.set:
        is_folder = bool(args.like or args.max_shard_size)
        format = args.format or default_format(args.dest, is_folder)
        options["replace"] = replacements(checkpoint, args, holds_objects=format != "safetensors")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CastOverflowWarning)  # the report says it
        report = checkpoint.export(**options)
    return _print_report(report, args)


def _recover(args: argparse.Namespace) -> int:
    checkpoint = di.recover(
        args.path, args.like, keep_unproven=args.keep_unproven, storage_options=args.storage_options
    )
    report = checkpoint.export(args.dest, "dcp", salvage=True, allow_code=args.allow_code)
    return _print_report(report, args)


def _print_report(report: di.ExportReport, args: argparse.Namespace) -> int:
    print_result(report, args)
    return exit_status(report.complete)


def _placement_rule(text: str) -> tuple[str, str]:
    pattern, equals, placements = text.partition("=")
    # The "=" of "Shard(dim=0)" follows no pattern.
    if not equals or "(" in pattern:
        return "*", text
    return pattern.strip(), placements
