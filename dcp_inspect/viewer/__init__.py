"""The mesh viewer, as a widget and as a page. Each takes one script, joined here from browser/."""

import re
from functools import cache
from importlib.resources import files

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";\n', re.MULTILINE)
_NAMED_EXPORT = re.compile(r"^export (?!default )", re.MULTILINE)


@cache
def asset(name: str) -> str:
    return files(__package__).joinpath("browser", name).read_text("utf-8")


@cache
def script(entry: str) -> str:
    """A module and all that it imports, in one scope. Top-level names must differ across them."""
    modules: dict[str, str] = {}
    _collect(entry, modules)
    return "\n".join(modules.values())


def _collect(name: str, modules: dict[str, str]) -> None:
    if name not in modules:
        for imported in _IMPORT.findall(asset(name)):
            _collect(imported, modules)
        modules[name] = _NAMED_EXPORT.sub("", _IMPORT.sub("", asset(name)))
