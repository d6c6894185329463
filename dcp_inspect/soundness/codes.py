"""The codes of what makes a step unsound or unusual, whichever feature reports it."""

from dcp_inspect.findings import Code, Codes

NOT_FINITE = ("nan-values", "inf-values")
DECIDED_BY_ONE_KEY = (*NOT_FINITE, "huge-values", "negative-moment")
"""Their rules need no other key's values, so they hold while only some keys are measured."""

CODES = Codes(
    {
        "nan-values": Code(
            "error",
            "weights, buffers, optimizer state or an optimizer's setting hold NaN. A warning in "
            "other tensors, such as metrics",
            "warning",
        ),
        "inf-values": Code(
            "error",
            "weights, optimizer state, running statistics or a learning rate hold Inf, or a "
            "buffer that was finite does. A warning in other tensors. Masks are not reported",
            "warning",
        ),
        "no-values": Code("error", "a weight that had elements has none"),
        "huge-values": Code("error", "a weight or a moment is far larger than training makes any"),
        "negative-moment": Code(
            "error",
            "a second moment or a running variance, which is a mean of squares, is negative",
        ),
        "values-wiped": Code(
            "error",
            "weights or moments became zeros, in whole or in one shard. A warning where pruning, "
            "decay or a reset can explain it",
            "warning",
        ),
        "values-jumped": Code(
            "error",
            "weights or moments grew or shrank by orders of magnitude. A warning for a smaller "
            "jump, or one that weight decay can explain",
            "warning",
        ),
        "optimizer-stale": Code(
            "error", "weights were trained, but their moments are those of an earlier step"
        ),
        "weights-stale": Code(
            "error",
            "one rank's part of the weights is that of an earlier step. A warning where rounding "
            "can explain it",
            "warning",
        ),
        "counters-disagree": Code(
            "error",
            "an optimizer's step counters agreed before and no longer do. A warning where "
            "freezing some layers can explain it",
            "warning",
        ),
        "step-mismatch": Code(
            "error",
            "the step stored inside did not go forward with the folder's name. A warning where "
            "it went forward, but no longer equals the name",
            "warning",
        ),
        "part-missing": Code(
            "error",
            "the step lacks weights, an optimizer, some of a parameter's moments, or other state "
            "that a resume needs and the steps before it have",
        ),
        "no-optimizer": Code("warning", "no step seems to hold optimizer state"),
    }
)
