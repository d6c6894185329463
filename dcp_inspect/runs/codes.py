"""The codes that `scan` adds to those of `check` and of `soundness`."""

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
        "tracker-wrong": Code(
            "error", "a tracker file or a `latest` link names an absent, unsound or set-aside step"
        ),
        "set-aside": Code(
            "warning", "the name says that it is unfinished or discarded, so it is never chosen"
        ),
        "keys-dropped": Code(
            "warning", "weights or optimizer state of the step before are absent or renamed"
        ),
        "weights-unchanged": Code("warning", "no weight has changed since the step before"),
    }
)
