"""The codes that `scan` adds to those of `check`."""

from dcp_inspect.findings import Code, Codes

CODES = Codes(
    {
        "no-checkpoint": Code(
            "error",
            "a folder is named like a step but holds no checkpoint, or the newest steps lack the "
            "model or optimizer of an earlier one, or a part that was always there",
        ),
        "unsupported": Code(
            "error", "the metadata is past a limit, or in a form that cannot be read"
        ),
        "unreadable-values": Code("error", "a followed tensor is damaged"),
        "nan-values": Code("error", "a followed tensor holds NaN"),
        "inf-values": Code("error", "a followed tensor holds Inf"),
        "keys-dropped": Code(
            "warning", "tensors of the step before are absent, as in a salvage or a model-only save"
        ),
        "weights-unchanged": Code("warning", "no weight has changed since the step before"),
    }
)
