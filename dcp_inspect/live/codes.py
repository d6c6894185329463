"""What live checks can find."""

from dcp_inspect.findings import Code, Codes

CODES = Codes(
    {
        "values-differ": Code(
            "error", "ranks hold different values under one key or replica, and only one is kept"
        ),
        "shapes-differ": Code("error", "ranks disagree on a key's shape or dtype"),
        "stateful-missing": Code(
            "error", "a Stateful runs a collective, and a rank of that group lacks it"
        ),
        "stateful-order": Code("error", "such Statefuls come in different orders"),
        "collective-mismatch": Code("error", "ranks run different collectives in one `state_dict`"),
        "state-dict-failed": Code("error", "a `state_dict` raised"),
        "partial-placement": Code("error", "a DTensor is `Partial`"),
        "strided-shard": Code(
            "error", "a strided shard leaves a rank with elements that are not one block"
        ),
        "local-shape": Code("error", "a local tensor is not the size that its layout declares"),
        "shards-missing": Code("error", "no rank holds some elements of a tensor"),
        "shards-overlap": Code("error", "different shards of a tensor overlap"),
        "shards-outside": Code("error", "a shard lies outside its tensor"),
        "meta-tensor": Code("error", "a tensor is on the meta device, so it has no values"),
        "unpicklable-value": Code("error", "a value cannot be pickled"),
        "duplicate-key": Code("error", "two nested keys join to the same name"),
        "rank-absent": Code("error", "a rank did not take part within the timeout"),
        "bad-chunks": Code("error", "a tensor's own account of its chunks cannot be saved"),
        "local-shard": Code(
            "warning", "a plain tensor looks like one rank's shard, though ranks agree so far"
        ),
        "nested-stateful": Code("warning", "a Stateful below the top level is pickled whole"),
        "non-string-key": Code(
            "warning", 'a plain value under a key such as `0` loads under `"0"`'
        ),
        "unreadable-value": Code("warning", "a value could not be read for comparison"),
        "keys-differ": Code("info", "some keys are on some ranks only, which DCP handles"),
        # From the round trips only
        "wrong-values": Code("error", "loaded values are not the saved ones"),
        "not-restored": Code("error", "the load never wrote some elements"),
        "not-loaded": Code(
            "error", "saved keys that no rank loaded, such as the state of a new optimizer"
        ),
        "not-saved": Code(
            "error",
            "keys of the destination were not saved; a warning if the load allows it",
            "warning",
        ),
        "shape-changed": Code("error", "the destination has another shape"),
        "load-ignored": Code(
            "error", "`load_state_dict` ignores a value; info for a likely constant", "info"
        ),
        "save-failed": Code("error", "`dcp.save` raised"),
        "load-failed": Code("error", "`dcp.load` raised"),
        "verify-failed": Code("error", "an assertion in `verify` failed"),
        "nothing-saved": Code("error", "the state is empty"),
        "loss-diverges": Code("error", "the resumed losses differ"),
        "state-diverges": Code(
            "error", "the losses agree, but the two runs end in different states"
        ),
        "no-loss": Code("error", "there are no finite losses to compare"),
        "values-cast": Code("warning", "the destination's dtype changed values"),
        "unexpected-outcome": Code("error", "a scenario's case did not go as it should"),
        "skipped": Code("info", "a scenario did not run"),
    }
)
