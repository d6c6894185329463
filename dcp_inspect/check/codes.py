"""The codes of `check` and `seal`, which are also those that a `DamageError` carries."""

from dcp_inspect.findings import Code, Codes

CODES = Codes(
    {
        "metadata-missing": Code(
            "error",
            "data files, but no `.metadata`: `cp dir/*`, another node's disk, or a failed save. "
            "Try `recover`",
        ),
        "metadata-unfinished": Code(
            "error", "only `.metadata.tmp`: the save was killed in its last step. Use `recover`"
        ),
        "metadata-truncated": Code("error", "a metadata file ends early"),
        "metadata-corrupt": Code(
            "error", "it does not parse, or gives an item a negative byte range"
        ),
        "metadata-garbled": Code(
            "error",
            "it reads here, but is not as torch writes it: a name or a key is one character off, "
            "or a record is malformed (deep)",
        ),
        "metadata-name-unknown": Code(
            "warning", "it has a `torch.*` name that no known release writes there"
        ),
        "metadata-stale": Code(
            "error", "an old `.metadata` hides a rank-local save, and torch prefers it"
        ),
        "index-stale": Code(
            "error",
            "the metadata changed after `open`; the other findings are about the new one. A "
            "warning if the layout is the same",
            "warning",
        ),
        "chunk-gap": Code(
            "error", "no chunk covers a region, as when a DTensor is saved with `no_dist=True`"
        ),
        "chunk-overlap": Code("error", "several chunks claim a region"),
        "chunk-out-of-bounds": Code("error", "a chunk reaches outside its tensor"),
        "no-storage-entry": Code(
            "error", "the metadata does not say where a chunk's or an object's bytes are"
        ),
        "byte-range-overlap": Code(
            "error",
            "it gives several items the same bytes. Tied weights that share one item are no fault",
        ),
        "corrupt-recorded-layouts": Code(
            "error",
            "what `RecordingPlanner` stored is malformed. Only a call that needs the layouts "
            "raises it; the tensors are not affected",
        ),
        "unsafe-path": Code("error", "it names a file outside the checkpoint, which is not read"),
        "file-missing": Code("error", "a data file is absent"),
        "ranks-absent": Code(
            "error", "all data files of several ranks are absent, as with node-local disks"
        ),
        "file-truncated": Code(
            "error", "a file is empty or cut short; items before the cut still read"
        ),
        "lfs-pointer": Code(
            "error", "a Git LFS pointer stands in for the file: run `git lfs pull`"
        ),
        "file-too-long": Code(
            "warning",
            "bytes follow the last item. An error in a `.safetensors` file, which its library "
            "refuses",
            "error",
        ),
        "unreferenced-files": Code("info", "files of an earlier save that a load does not need"),
        "checksum-mismatch": Code(
            "error", "an item's bytes do not have their recorded CRC-32 (deep)"
        ),
        "corrupt-item": Code(
            "error",
            "its zip headers, padding, directory or compression are damaged (deep), or a "
            "safetensors header is",
        ),
        "item-mismatch": Code(
            "error",
            "what is stored is not what the metadata describes: another shape or dtype, or no "
            "archive (deep). The whole file is distrusted if its size is wrong too, which any "
            "check finds, or if it holds sound archives of another layout",
        ),
        "dtype-stale": Code(
            "warning",
            "all of a tensor's chunks are of another float or integer dtype than declared, as "
            "after plan caching (deep). Reading converts them, with a `RuntimeWarning`",
        ),
        "side-file-damaged": Code(
            "error",
            "a `torch.save`, safetensors or JSON file beside the shards is cut or damaged (deep)",
        ),
        "weights-without-values": Code(
            "error",
            "a weight is named but has no values: it has the shape [0], as when it is saved under"
            " ZeRO-3 or FSDP without a gather, or it is frozen and a ZeRO-3 save lacks it. The "
            "fix names a checkpoint nearby that has them",
        ),
        "flat-parameters": Code(
            "warning",
            "it holds FSDP1's flat parameters (`LOCAL_STATE_DICT`), which only the same job can "
            "load",
        ),
        "load-runs-code": Code(
            "error",
            "loading it with torch would call a function that runs commands or touches files "
            "(deep, except in the metadata). A warning if the function is only stored",
            "warning",
        ),
        "load-imports": Code(
            "info", "the classes and functions from outside torch that a load would import (deep)"
        ),
        "rank-local-save": Code(
            "warning",
            "saved with `use_collectives=False`, so any other layout loads with holes. "
            '`export(dest, format="dcp")` cures it',
        ),
        "rank-metadata-missing": Code(
            "error",
            "a rank's `__N.metadata` is absent. If the last ranks left no file at all, only "
            "`chunk-gap` can show it",
        ),
        "copies-differ": Code(
            "warning", "ranks stored different values for one key and region (deep)"
        ),
        "key-conflict": Code(
            "warning",
            "ranks give one key different shapes or dtypes. An error among safetensors files",
            "error",
        ),
        "overwrite-suspected": Code(
            "warning",
            "some data files are much newer than `.metadata` and the rest, or `.metadata.tmp` "
            "lies beside it. In rank-local and per-rank safetensors saves, some ranks' files are "
            "much newer than the others",
        ),
        "steps-disagree": Code(
            "warning",
            "each file's optimizer `step` values agree, but the files' differ (deep). A save may "
            "put them all in one file, and then leaves no such clue",
        ),
        "rank-state-stored-once": Code(
            "warning", "a key named like RNG or data-loader state is stored once for several ranks"
        ),
        "recovered": Code(
            "info", "`recover` opened this checkpoint, on the evidence that the message gives"
        ),
        "key-unproven": Code(
            "warning",
            "a recovered key reads because of `keep_unproven=True`, but nothing shows that its item"
            " is not another key's",
        ),
        "key-withheld": Code(
            "error",
            "a recovered key does not read: it is unproven, or has changed places",
        ),
        "seal-mismatch": Code(
            "error",
            "a file is not the one that was sealed, is gone, or was added. A warning for a side "
            "file that no framework is known to need",
            "warning",
        ),
        "seal-stale": Code("warning", "the seal is from an earlier save into this folder"),
        "seal-corrupt": Code("warning", "the seal itself is damaged, and was not used"),
        "seal-too-new": Code("warning", "a newer release wrote the seal, and it was not used"),
    }
)
