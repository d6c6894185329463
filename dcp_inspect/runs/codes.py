"""The codes that `scan` adds to those of `check` and of `soundness`."""

from dcp_inspect.findings import Code, Codes

CODES = Codes(
    {
        "no-checkpoint": Code(
            "error",
            "A folder is named like a step but holds no checkpoint. It is also given if the "
            "newest steps lack the model or the optimizer of an earlier one, or a part that every "
            "earlier step had.",
        ),
        "unsupported": Code(
            "error", "The metadata exceeds a limit, or has a form that cannot be read."
        ),
        "unreadable-values": Code("error", "A tensor that you follow with `keys=` is damaged."),
        "tracker-wrong": Code(
            "error",
            "A tracker file or a `latest` link names a step that is absent, unsound or set aside.",
        ),
        "set-aside": Code(
            "warning",
            "The folder's name says that it is unfinished or discarded, so it is never chosen.",
        ),
        "keys-dropped": Code(
            "warning", "Weights or optimizer state that the step before had are absent or renamed."
        ),
        "weights-unchanged": Code("warning", "No weight has changed since the step before."),
    }
)
