"""The flags that rename keys, which diff and export share."""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dcp_inspect.errors import UsageError
from dcp_inspect.wording import near_names, quoted, some


def add_renaming(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rename-file", metavar="FILE", help="a JSON object from keys to new keys")
    add(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="rename the key OLD or, if there is none, replace the text OLD in every key",
    )
    add("--strip-prefix", metavar="TEXT", help="take this off the start of each key that has it")


def renaming(args: argparse.Namespace, keys: Sequence[str]) -> dict[str, str]:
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
    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        # JSON readers keep the last of a repeated name, which would drop a rename unseen.
        counts = Counter(key for key, _ in pairs)
        repeated = [key for key, count in counts.items() if count > 1]
        if repeated:
            raise UsageError(
                f"{quoted(file)} names {some(repeated)} more than once. Keep one line for each key."
            )
        return dict(pairs)

    data = Path(file).expanduser().read_bytes()
    try:
        names = json.loads(data, object_pairs_hook=without_repeats)
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{quoted(file)} is not JSON: {error}.") from None
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise UsageError(f'{quoted(file)} must hold one object, as in {{"old.key": "new.key"}}.')
    return names
