"""The commands that look inside one checkpoint: summary, ls and show."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from dcp_inspect.cli.common import (
    FINE,
    Commands,
    add_command,
    add_keys,
    add_path,
    opened,
    print_json,
    print_result,
)
from dcp_inspect.errors import UsageError
from dcp_inspect.wording import printable, quoted

if TYPE_CHECKING:
    from dcp_inspect.checkpoint import Checkpoint

_FRAMES = ("shards", "objects", "files", "ranks")
_PREVIEW_EDGE = 6


def register(commands: Commands) -> None:
    summary = add_command(commands, "summary", _summary, "size, dtypes, ranks, mesh and producer")
    add_path(summary, mesh=True)
    summary.add_argument(
        "--plot", metavar="FILE", help="also draw the mesh, into a PNG, SVG or PDF"
    )

    ls = add_command(commands, "ls", _ls, "list tensors and objects")
    add_path(ls, mesh=True)
    ls.add_argument("patterns", nargs="*", metavar="GLOB", help="the same as --keys")
    add_keys(ls)
    frames = ls.add_mutually_exclusive_group()
    for name in _FRAMES:
        frames.add_argument(
            f"--{name}", dest="frame", action="store_const", const=name, help=f"list the {name}"
        )

    show = add_command(commands, "show", _show, "one tensor's layout and values, or one object")
    add_path(show, mesh=True)
    show.add_argument("key", help="a flat key, or a side file's name")
    show.add_argument("--slice", metavar="INDEX", help="the values to show, such as 10:20,:4")
    show.add_argument("--rank", type=int, help="whose copy of an object, in a rank-local save")
    show.add_argument("--plot", metavar="FILE", help="also draw the tensor's shards")


def _summary(args: argparse.Namespace) -> int:
    checkpoint = opened(args)
    print_result(checkpoint.summary(), args)
    _save_plot(checkpoint, None, args)
    return FINE


def _ls(args: argparse.Namespace) -> int:
    from dcp_inspect.catalog.summary import tensor_table
    from dcp_inspect.display.page import Page, Table

    checkpoint = opened(args)
    patterns = [*args.patterns, *(args.keys or ())]
    if patterns and args.frame in ("files", "ranks"):
        raise UsageError(f"--{args.frame} lists no keys, so it takes no pattern.")
    keys = checkpoint.keys(patterns or None)
    names = [args.frame] if args.frame else ["tensors", "objects"]
    frames = {}
    for name in names:
        frame = getattr(checkpoint, name)
        frames[name] = frame[frame["key"].isin(keys)] if patterns else frame
    if args.json:
        print_json(frames)
        return FINE
    tables = []
    for name, frame in frames.items():
        if frame.empty and not args.frame:
            continue
        if name == "tensors":
            tables.append(tensor_table("Tensors", list(frame.itertuples(index=False, name=None))))
        else:
            tables.append(Table.of(name.capitalize(), frame, len(frame)))
    print(Page(f"Checkpoint {checkpoint.label}", parts=tables).text())
    return FINE


def _show(args: argparse.Namespace) -> int:
    checkpoint = opened(args)
    if checkpoint.is_tensor(args.key):
        _show_tensor(checkpoint, args)
        _save_plot(checkpoint, args.key, args)
        return FINE
    value = checkpoint.read(args.key, rank=args.rank)
    if args.slice or args.plot:
        flag = "--slice" if args.slice else "--plot"
        raise UsageError(f"{flag} is for tensors, and {quoted(args.key)} is none.")
    if args.json:
        print_json({"key": args.key, "value": value})
    else:
        _print_lines(value if isinstance(value, str) else repr(value))
    return FINE


def _show_tensor(checkpoint: Checkpoint, args: argparse.Namespace) -> None:
    tensor, layout = checkpoint[args.key], checkpoint.layout(args.key)
    typed = args.slice or _first_corner(tensor.shape)
    index = _parse_index(typed)

    def values() -> Any:
        if args.rank is None:
            return tensor[index]
        return checkpoint.read(args.key, rank=args.rank)[index]

    if args.json:
        shards = checkpoint.shards
        facts = {"key": args.key, "shape": tensor.shape, "dtype": tensor.dtype}
        inferred = {"evidence": layout.evidence, "candidates": layout.candidates}
        stored = {"shards": shards[shards["key"] == args.key], "slice": typed, "values": values()}
        print_json(facts | inferred | stored)
        return
    # The layout comes first, since it is still worth seeing if the values are damaged.
    print(f"{layout}\n\nValues [{printable(typed)}], {printable(tensor.dtype)}", flush=True)
    _print_lines(str(values()))


def _first_corner(shape: tuple[int, ...]) -> str:
    """An index, as it is typed, of a few rows and columns of the first matrix."""
    parts = []
    for dim, size in enumerate(shape):
        is_row_or_column = dim >= len(shape) - 2
        edge = _PREVIEW_EDGE if is_row_or_column else 1
        parts.append(f":{min(edge, size)}")
    return ", ".join(parts)


def _parse_index(text: str) -> tuple[Any, ...]:
    def part(word: str) -> Any:
        if ":" in word:
            return slice(*(int(bound) if bound.strip() else None for bound in word.split(":")))
        return ... if word.strip() == "..." else int(word)

    try:
        return tuple(part(word) for word in text.strip(" []").split(",") if word.strip())
    except (ValueError, TypeError):
        raise UsageError(f"--slice {quoted(text)} is no index. Write it as in 10:20,:4.") from None


def _print_lines(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))))


def _save_plot(checkpoint: Checkpoint, key: str | None, args: argparse.Namespace) -> None:
    if not args.plot:
        return
    figure = checkpoint.plot(key)
    try:
        figure.savefig(args.plot, dpi=150)
    except (ValueError, OSError) as error:
        raise UsageError(f"--plot cannot write {quoted(args.plot)}: {error}") from None
    if not args.json:
        print(f"\nWrote {printable(args.plot)}")
