"""What live checks can find."""

from dcp_inspect.findings import Code, Codes

CODES = Codes(
    {
        "values-differ": Code(
            "error",
            "Ranks hold different values for the same key or replica, and a save keeps only one "
            "of them.",
        ),
        "shapes-differ": Code("error", "Ranks disagree about a key's shape or dtype."),
        "stateful-missing": Code(
            "error",
            "A Stateful runs a collective, and one rank of that group does not have the Stateful.",
        ),
        "stateful-order": Code(
            "error", "Statefuls that run collectives come in different orders on different ranks."
        ),
        "collective-mismatch": Code(
            "error", "Ranks run different collectives in the same `state_dict`."
        ),
        "state-dict-failed": Code("error", "A `state_dict` method raised an error."),
        "partial-placement": Code("error", "A DTensor has a `Partial` placement."),
        "strided-shard": Code(
            "error", "A strided shard leaves a rank with elements that do not form one block."
        ),
        "local-shape": Code(
            "error", "A local tensor does not have the size that its layout declares."
        ),
        "shards-missing": Code("error", "Some elements of a tensor are held by no rank."),
        "shards-overlap": Code("error", "Different shards of a tensor overlap."),
        "shards-outside": Code("error", "A shard lies outside its tensor."),
        "meta-tensor": Code("error", "A tensor is on the meta device, so it has no values."),
        "unpicklable-value": Code("error", "A value cannot be pickled."),
        "duplicate-key": Code(
            "error", "Two nested keys get the same name when they are joined with dots."
        ),
        "rank-absent": Code("error", "A rank did not take part within the timeout."),
        "bad-chunks": Code(
            "error", "A tensor describes its own chunks in a way that cannot be saved."
        ),
        "local-shard": Code(
            "warning",
            "A plain tensor looks like one rank's shard, although the ranks' values agree so far.",
        ),
        "nested-stateful": Code(
            "warning", "A Stateful lies below the top level, so it is pickled whole."
        ),
        "non-string-key": Code(
            "warning", 'A plain value under a key such as `0` is loaded under `"0"`.'
        ),
        "unreadable-value": Code("warning", "A value could not be read, so it was not compared."),
        "keys-differ": Code("info", "Some keys are on some ranks only, which DCP can handle."),
        # From the round trips only
        "wrong-values": Code("error", "The loaded values are not the saved ones."),
        "not-restored": Code("error", "The load never wrote some elements."),
        "not-loaded": Code(
            "error",
            "No rank loaded these saved keys, as happens to the state of a fresh optimizer.",
        ),
        "not-saved": Code(
            "error",
            "These keys of the destination were not saved. It is a warning if the load allows "
            "that.",
            "warning",
        ),
        "shape-changed": Code("error", "The destination has another shape than what was saved."),
        "load-ignored": Code(
            "error",
            "`load_state_dict` ignores a value. It is only info if the value is probably a "
            "constant.",
            "info",
        ),
        "save-failed": Code("error", "`dcp.save` raised an error."),
        "load-failed": Code("error", "`dcp.load` raised an error."),
        "verify-failed": Code("error", "An assertion in your `verify` function failed."),
        "nothing-saved": Code("error", "The state is empty."),
        "loss-diverges": Code(
            "error", "The resumed run has other losses than the run that never stopped."
        ),
        "state-diverges": Code(
            "error", "The losses agree, but the two runs end in different states."
        ),
        "no-loss": Code("error", "There are no finite losses to compare."),
        "values-cast": Code(
            "warning", "The destination has another dtype, and the cast changed values."
        ),
        "unexpected-outcome": Code("error", "A case of a scenario did not go as it should."),
        "skipped": Code("info", "A scenario did not run."),
    }
)
