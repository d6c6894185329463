"""What a load of the export would import or call. The `dcp` and `torch` writers ask.

An export writes its own metadata and tensors, so only the objects that it carries over matter.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dcp_inspect import mention
from dcp_inspect.errors import UsageError
from dcp_inspect.export.codes import CODES
from dcp_inspect.findings import Finding
from dcp_inspect.formats.pickle.imports import Imports
from dcp_inspect.values.imports import NOT_FOLLOWED_BECAUSE, calls_text, foreign_text, holds_text
from dcp_inspect.wording import quoted


def hazard_findings(key: str, imports: Imports, allow_code: bool) -> Iterator[Finding]:
    """Raises for an object that would run commands or touch files, unless that is allowed."""
    if imports.hazards_called:
        message = calls_text(quoted(key), imports)
        if not allow_code:
            raise UsageError(
                f"{message} Nothing was exported. Leave it out with "
                f"{mention.parameter('exclude')} or, if you trust it, pass "
                f"{mention.option('allow_code', True)}."
            )
    elif imports.hazards_held:
        message = holds_text(quoted(key), imports)
    elif imports.is_partial:
        message = f"What loading {quoted(key)} would call is unknown: {NOT_FOLLOWED_BECAUSE}."
    else:
        return
    fix = (
        "Load the export with torch only if you trust its source. Otherwise "
        f"{mention.parameter('exclude')} this key."
    )
    yield CODES.finding("load-runs-code", message, fix, key)


def foreign_findings(imports: Mapping[str, Imports]) -> Iterator[Finding]:
    foreign = {key: found for key, found in imports.items() if found.foreign}
    if foreign:
        message, fix = foreign_text({quoted(key): found for key, found in foreign.items()})
        key = next(iter(foreign)) if len(foreign) == 1 else None
        yield CODES.finding("load-imports", message, fix, key)
