"""The codes of `check` and `seal`, which are also those that a `DamageError` carries."""

from dcp_inspect.findings import Code, Codes

CODES = Codes(
    {
        "metadata-missing": Code(
            "error",
            "There are data files, but no `.metadata`. The save failed, the file is on another "
            "node's disk, or `cp dir/*` skipped it. Try `recover`.",
        ),
        "metadata-unfinished": Code(
            "error",
            "There is only a `.metadata.tmp`, because the save was killed at its very end. Use "
            "`recover`.",
        ),
        "metadata-truncated": Code("error", "A metadata file ends early."),
        "metadata-corrupt": Code(
            "error", "The metadata cannot be parsed, or gives an item a negative byte range."
        ),
        "metadata-garbled": Code(
            "error",
            "The metadata can be read here, but is not as torch writes it. A name or a key is one "
            "character off, or a record is malformed (deep).",
        ),
        "metadata-name-unknown": Code(
            "warning",
            "The metadata has a `torch.*` name that no known release of torch writes there.",
        ),
        "metadata-stale": Code(
            "error",
            "An old `.metadata` lies beside a newer rank-local save, and torch would use the old "
            "one.",
        ),
        "index-stale": Code(
            "error",
            "The metadata changed after `open`, and the other findings are about the new "
            "metadata. It is a warning if the layout is the same.",
            "warning",
        ),
        "chunk-gap": Code(
            "error",
            "No shard covers some region of a tensor, as when a DTensor is saved with "
            "`no_dist=True`.",
        ),
        "chunk-overlap": Code("error", "Several shards claim the same region of a tensor."),
        "chunk-out-of-bounds": Code("error", "A shard reaches outside its tensor."),
        "no-storage-entry": Code(
            "error", "The metadata does not say where a shard or an object is stored."
        ),
        "byte-range-overlap": Code(
            "error",
            "The metadata gives several items the same bytes. Tied weights that share one item "
            "are not reported.",
        ),
        "corrupt-recorded-layouts": Code(
            "error",
            "The recorded layouts are malformed. Only a call that needs the layouts raises this, "
            "and the tensors are not affected.",
        ),
        "unsafe-path": Code(
            "error", "The metadata names a file outside the checkpoint. That file is not read."
        ),
        "file-missing": Code("error", "A data file is absent."),
        "ranks-absent": Code(
            "error",
            "All data files of several ranks are absent, as when each node saved to its own disk.",
        ),
        "file-truncated": Code(
            "error", "A file is empty or cut short. The items before the cut can still be read."
        ),
        "lfs-pointer": Code("error", "The file is only a Git LFS pointer. Run `git lfs pull`."),
        "file-too-long": Code(
            "warning",
            "There are bytes after the last item of a file. In a `.safetensors` file it is an "
            "error, because that library refuses the file.",
            "error",
        ),
        "unreferenced-files": Code("info", "An earlier save left files that a load does not need."),
        "checksum-mismatch": Code(
            "error", "An item's bytes do not match their recorded checksum (deep)."
        ),
        "corrupt-item": Code(
            "error",
            "An item's zip headers, padding, directory or compression are damaged (deep), or a "
            "safetensors header is.",
        ),
        "item-mismatch": Code(
            "error",
            "An item has another shape or dtype than the metadata says, or is not an archive at "
            "all (deep). All items of its file count as lost if the file holds intact archives of "
            "another layout, or if its size is wrong too, which a quick check also finds.",
        ),
        "dtype-stale": Code(
            "warning",
            "All shards of a tensor have another float or integer dtype than the metadata says, "
            "as can happen with plan caching (deep). Reading converts them, with a "
            "`RuntimeWarning`.",
        ),
        "side-file-damaged": Code(
            "error",
            "A `torch.save`, safetensors or JSON file beside the shards is cut short or damaged "
            "(deep).",
        ),
        "weights-without-values": Code(
            "error",
            "A weight is named but has no values. Either it has the shape [0], because it was "
            "saved under ZeRO-3 or FSDP without a gather, or it is frozen and a ZeRO-3 save lacks "
            "it. If a checkpoint nearby has the values, the fix names it.",
        ),
        "flat-parameters": Code(
            "warning",
            "The checkpoint holds FSDP1's flat parameters (`LOCAL_STATE_DICT`), which only the "
            "same job can load.",
        ),
        "load-runs-code": Code(
            "error",
            "Loading it with torch would call a function that runs commands or touches files "
            "(deep, except in the metadata). It is a warning if the function is only stored.",
            "warning",
        ),
        "load-imports": Code(
            "info",
            "A load with torch would import these classes and functions from outside torch (deep).",
        ),
        "rank-local-save": Code(
            "warning",
            "It was saved with `use_collectives=False`, so torch leaves holes when it loads it on "
            'any other layout. `export(dest, format="dcp")` writes a copy that loads anywhere.',
        ),
        "rank-metadata-missing": Code(
            "error",
            "A rank's `__N.metadata` is absent. If the last ranks left no file at all, that shows "
            "only through a seal by `SealingWriter`, or as a `chunk-gap`.",
        ),
        "copies-differ": Code(
            "warning", "Ranks stored different values for the same region of the same key (deep)."
        ),
        "key-conflict": Code(
            "warning",
            "Ranks give one key different shapes or dtypes. Among safetensors files it is an "
            "error.",
            "error",
        ),
        "overwrite-suspected": Code(
            "warning",
            "A second save may have been killed in this folder. Some data files are much newer "
            "than `.metadata` and the rest, or a `.metadata.tmp` lies beside it. In rank-local "
            "and per-rank safetensors saves, some ranks' files are much newer than the others.",
        ),
        "steps-disagree": Code(
            "warning",
            "The optimizer's `step` values agree within each file, but differ between files "
            "(deep). A save that puts them all in one file leaves no such clue.",
        ),
        "rank-state-stored-once": Code(
            "warning",
            "A key that is named like RNG or data-loader state is stored only once, although each "
            "rank probably had its own.",
        ),
        "recovered": Code(
            "info", "`recover` opened this checkpoint. The message gives the evidence."
        ),
        "key-unproven": Code(
            "warning",
            "A recovered key can be read because of `keep_unproven=True`, but nothing proves that "
            "its values are not another key's.",
        ),
        "key-withheld": Code(
            "error",
            "A recovered key cannot be read, because it is unproven or its item has moved.",
        ),
        "seal-mismatch": Code(
            "error",
            "A file is not the one that was sealed, is gone, or was added. It is a warning for a "
            "side file that no framework is known to need.",
            "warning",
        ),
        "seal-stale": Code("warning", "The seal is from an earlier save into this folder."),
        "seal-corrupt": Code("warning", "The seal itself is damaged, and was not used."),
        "seal-too-new": Code(
            "warning", "A newer release of this package wrote the seal, and it was not used."
        ),
    }
)
