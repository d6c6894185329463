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
        "nan-values": Code(
            "error",
            "a followed tensor or, with `strict`, an optimizer's setting holds NaN. A warning in a "
            "side file without model or optimizer state",
            "warning",
        ),
        "inf-values": Code(
            "error",
            "a followed tensor holds Inf. With `strict`, a warning for a buffer that has held as "
            "many since the first step, as a mask does",
            "warning",
        ),
        "part-missing": Code(
            "error",
            "with `strict`: a step has less of the model or optimizer than an earlier one, none "
            "where another has some, or lacks other state or a side file that earlier ones had",
        ),
        "tracker-wrong": Code(
            "error", "a tracker file or a `latest` link names an absent or unsound step"
        ),
        "no-optimizer": Code("warning", "with `strict`: no step seems to hold optimizer state"),
        "keys-dropped": Code(
            "warning", "tensors of the step before are absent, as in a salvage or a model-only save"
        ),
        "weights-unchanged": Code("warning", "no weight has changed since the step before"),
    }
)
