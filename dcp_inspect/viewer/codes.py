"""The finding codes of a scan of all keys. Those of `check`, and NaN and Inf, are shown too."""

from dcp_inspect.findings import Code, Codes

CODES = Codes(
    {
        "differs": Code(
            "error", "A key's values, shape or dtype differ from the other's, or only one has it"
        ),
        "not-judged": Code(
            "error",
            "Values are damaged or cannot be compared. A warning if a sound copy was read, or "
            "the dtype has no NaN to look for",
            "warning",
        ),
    }
)
