"""The codes of what makes a step unsound or unusual, whichever feature reports it."""

from dcp_inspect.findings import Code, Codes

NOT_FINITE = ("nan-values", "inf-values")
DECIDED_BY_ONE_KEY = (*NOT_FINITE, "huge-values", "negative-moment")
"""Their rules need no other key's values, so they hold while only some keys are measured."""

CODES = Codes(
    {
        "nan-values": Code(
            "error",
            "Weights, buffers, optimizer state or an optimizer's settings hold NaN. It is a "
            "warning in other tensors, such as metrics.",
            "warning",
        ),
        "inf-values": Code(
            "error",
            "Weights, optimizer state, running statistics or a learning rate hold Inf, or a "
            "buffer that used to be finite does. It is a warning in other tensors. Masks are not "
            "reported.",
            "warning",
        ),
        "no-values": Code("error", "A weight that used to have elements now has none."),
        "huge-values": Code(
            "error", "A weight or a moment is far larger than training ever makes one."
        ),
        "negative-moment": Code(
            "error",
            "A second moment or a running variance is negative, although it is a mean of squares.",
        ),
        "values-wiped": Code(
            "error",
            "Weights or moments became zeros, entirely or in one shard. It is a warning if "
            "pruning, decay or a reset can explain that.",
            "warning",
        ),
        "values-jumped": Code(
            "error",
            "Weights or moments grew or shrank by orders of magnitude. It is a warning for a "
            "smaller jump, or one that weight decay can explain.",
            "warning",
        ),
        "optimizer-stale": Code(
            "error", "Weights were trained, but their moments are still those of an earlier step."
        ),
        "weights-stale": Code(
            "error",
            "One rank's part of the weights is still that of an earlier step. It is a warning if "
            "rounding can explain that.",
            "warning",
        ),
        "counters-disagree": Code(
            "error",
            "An optimizer's step counters used to agree, and no longer do. It is a warning if "
            "freezing some layers can explain that.",
            "warning",
        ),
        "step-mismatch": Code(
            "error",
            "The step that is stored in the checkpoint did not go forward with the folder's name. "
            "It is a warning if it went forward, but no longer equals the name.",
            "warning",
        ),
        "part-missing": Code(
            "error",
            "The step lacks something that a resume needs and that the steps before it have: "
            "weights, an optimizer, some of a parameter's moments, or other state.",
        ),
        "no-optimizer": Code("warning", "No step seems to hold optimizer state."),
    }
)
