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
    """Each key's new name. The file comes first, then each --rename, then --strip-prefix."""
    names = {key: key for key in keys}
    if args.rename_file:
        names = _apply_file(names, args.rename_file)
    for rule in args.rename:
        names = _apply_rule(names, rule)
    if args.strip_prefix:
        names = _strip_prefix(names, args.strip_prefix)
    return names


def _apply_file(names: dict[str, str], file: str) -> dict[str, str]:
    from_file = _read_names(file)
    unknown = [key for key in from_file if key not in names]
    if unknown:
        similar = near_names(unknown[0], names)
        guess = f" Did you mean {some(similar)}?" if similar else ""
        raise UsageError(
            f"--rename-file maps whole keys of the checkpoint, which has no {some(unknown)}.{guess}"
            " To change a part of many keys, use --rename."
        )
    return names | from_file


def _apply_rule(names: dict[str, str], rule: str) -> dict[str, str]:
    old, equals, new = rule.partition("=")
    if not old or not equals:
        raise UsageError(f"--rename takes OLD=NEW, and not {quoted(rule)}.")
    if old == new:
        return names
    if old in names.values():
        changed = {key: new if name == old else name for key, name in names.items()}
    else:
        changed = {key: name.replace(old, new) for key, name in names.items()}
    _require_change(names, changed, "--rename", old)
    return changed


def _strip_prefix(names: dict[str, str], prefix: str) -> dict[str, str]:
    # "model" means "model.", and not the start of "model_ema".
    is_whole_part = any(name.startswith(f"{prefix}.") for name in names.values())
    start = f"{prefix}." if is_whole_part else prefix
    changed = {key: name.removeprefix(start) for key, name in names.items()}
    _require_change(names, changed, "--strip-prefix", prefix)
    return changed


def _require_change(names: dict[str, str], changed: dict[str, str], flag: str, text: str) -> None:
    if changed == names:
        examples = near_names(text, names.values()) or list(names.values())
        raise UsageError(f"{flag} {quoted(text)} changes no key. There are {some(examples, 3)}.")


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

    try:
        data = Path(file).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"--rename-file cannot read {quoted(file)}: {error.strerror}.") from None
    try:
        names = json.loads(data, object_pairs_hook=without_repeats)
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{quoted(file)} is not JSON: {error}.") from None
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise UsageError(f'{quoted(file)} must hold one object, as in {{"old.key": "new.key"}}.')
    return names
