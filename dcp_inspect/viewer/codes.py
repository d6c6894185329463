"""The viewer's own finding codes. It also shows those of `check` and of soundness."""

from dcp_inspect.findings import Code, Codes

CODES = Codes(
    {
        "differs": Code(
            "error", "A key's values, shape or dtype differ from the other's, or only one has it"
        ),
        "not-judged": Code(
            "error",
            "A key cannot be compared with the other's. A warning where its values are in a form "
            "that cannot be read",
            "warning",
        ),
        "files-changed": Code("error", "A file was replaced or removed while the viewer was open"),
        "step-unsound": Code("error", "Below a history: it found this step damaged or unsound"),
        "anomaly": Code("warning", "Below a history: this key moved out of line at this step"),
    }
)
