"""The viewer's own finding codes. It also shows those of `check` and of soundness."""

from dcp_inspect.findings import Code, Codes

CODES = Codes(
    {
        "differs": Code(
            "error",
            "A key's values, shape or dtype differ from those in the other checkpoint, or only "
            "one of the two has the key.",
        ),
        "not-judged": Code(
            "error",
            "A key cannot be compared with the other checkpoint's. It is a warning if its values "
            "are in a form that cannot be read.",
            "warning",
        ),
        "files-changed": Code("error", "A file was replaced or removed while the viewer was open."),
        "step-unsound": Code(
            "error", "The history above the viewer found this step damaged or unsound."
        ),
        "anomaly": Code(
            "warning",
            "The history above the viewer found that this key moved unusually at this step.",
        ),
    }
)
