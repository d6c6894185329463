"""One HTML file that holds pages of text, the viewer and the viewer's data."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from html import escape
from typing import Any

from dcp_inspect.display.page import Page
from dcp_inspect.viewer.assets import asset, script
from dcp_inspect.wording import printable

OPENING = '<!doctype html>\n<html lang="en" data-generator="dcp-inspect">\n'


def as_json(data: Any) -> str:
    """ASCII without a `<`, so nothing in it can end or unsettle a script element."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")


def document(title: str, above: Sequence[Page], data: Any, below: Sequence[Page]) -> str:
    code = script("explore_page.js")
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    # The one script with this hash may run, and nothing may be fetched or sent.
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "base-uri 'none'; form-action 'none'"
    )
    return f"""{OPENING}<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(printable(title, 200))}</title>
<style>{asset("document.css")}{asset("viewer.css")}</style>
</head>
<body>
{_sections(above)}
<section id="viewer"><p>The viewer needs JavaScript. The rest of this page does not.</p></section>
{_sections(below)}
<script id="data" type="application/json">{as_json(data)}</script>
<script type="module">{code}</script>
</body>
</html>
"""


def _sections(pages: Sequence[Page]) -> str:
    return "\n".join(f"<section>{page.html()}</section>" for page in pages)
