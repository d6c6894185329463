"""The finding codes of preflight."""

from dcp_inspect.findings import Code, Codes

CODES = Codes(
    {
        "key-missing": Code(
            "error",
            "the checkpoint lacks a key of the target. A warning with `allow_partial_load`, "
            "unless the tensor is on meta",
            "warning",
        ),
        "rename-needed": Code("error", "`.rename` repairs missing keys"),
        "rename-uncertain": Code(
            "warning",
            "`.rename` gives one module alone another name. It may be a new module of the same "
            "shape, such as a fresh head",
        ),
        "rename-ambiguous": Code("error", "missing keys have several equally good matches"),
        "nothing-matches": Code("error", "no key would be loaded"),
        "keys-unread": Code("warning", "saved keys are dropped inside a branch that is loaded"),
        "keys-skipped": Code("info", "the target leaves out whole branches or optimizers"),
        "flattening-fallback": Code(
            "error", "torch mistakes the checkpoint for one of torch 2.3, and asks for dicts whole"
        ),
        "weights-fused": Code(
            "error", "one side has a fused weight, such as `qkv_proj`, and the other its parts"
        ),
        "weights-stacked": Code(
            "error", "one side has experts or layers in one tensor, and the other one by one"
        ),
        "weights-tied": Code(
            "error", "the target's own head is missing, and the saved embedding has its shape"
        ),
        "lora-unmerged": Code(
            "error", "nothing reads the saved LoRA adapters, so the fine-tune would be lost"
        ),
        "scale-needed": Code("error", "a float8 or int8 weight would be loaded without its scale"),
        "shape-mismatch": Code("error", "with a reason, if names or shapes give evidence of one"),
        "kind-mismatch": Code("error", "a tensor on one side and an object on the other"),
        "dtype-narrower": Code("warning", "the silent cast can overflow or round"),
        "dtype-wider": Code("info", "the cast loses nothing"),
        "dtype-uncastable": Code("error", "a quantized or packed dtype against another"),
        "tied-conflict": Code(
            "error",
            "keys share memory in the target, but are saved with different values. A warning if "
            "they could not be compared",
            "warning",
        ),
        "meta-unfilled": Code(
            "error", "a module's meta tensor is not in the state dict, as a rotary table is not"
        ),
        "optimizer-state-unread": Code(
            "error",
            "the target's optimizer has no state to fill: it is fresh, or gradients kept torch "
            "from creating it",
        ),
        "parameter-state-missing": Code(
            "error", "a parameter had no gradient before the save", "warning"
        ),
        "parameter-state-unread": Code(
            "warning",
            "a parameter is now frozen, and its state is dropped. An error if it is seen to be "
            "trainable",
            "error",
        ),
        "parameter-state-partial": Code(
            "error",
            "a parameter's state has other entries, as with another optimizer or `amsgrad`",
            "warning",
        ),
        "parameter-group-mismatch": Code(
            "error",
            "groups, or a scheduler's rates, are regrouped, empty, saved for other parameters, in "
            "another order or flattened on one side. A warning if parameters only get other "
            "options, or if the order is in doubt",
            "warning",
        ),
        "optimizer-numbering": Code(
            "error",
            "one side numbers the parameters, the other names them, and nothing links the two",
        ),
        "optimizer-state-changed": Code(
            "error",
            "torch's `load_state_dict` casts the state to its parameter's dtype, or garbles a "
            "text. A warning for a wider dtype, for single numbers, and if your own code makes "
            "that call",
            "warning",
        ),
        "optimizer-load-raises": Code(
            "error", "torch's `load_state_dict` raises for the state, as for a numpy array in it"
        ),
        "world-size-changed": Code(
            "error",
            "keys carry a rank number. More ranks fail; fewer silently drop state",
            "warning",
        ),
        "region-unfilled": Code(
            "error",
            "no stored chunk covers a part of this rank's tensor. A warning if the hole is in "
            "another rank's part",
            "warning",
        ),
        "file-missing": Code(
            "error",
            "a file that this rank needs is absent. A warning if only other ranks need it, as for"
            " the next four",
            "warning",
        ),
        "file-truncated": Code("error", "it ends too early", "warning"),
        "lfs-pointer": Code("error", "it is a Git LFS pointer", "warning"),
        "item-mismatch": Code("error", "it is from another rank or another save", "warning"),
        "no-storage-entry": Code(
            "error", "the metadata does not say where a chunk is stored", "warning"
        ),
        "corrupt-item": Code(
            "error", "a safetensors header or the start of a stored tensor is damaged"
        ),
        "seal-mismatch": Code("error", "a file is not the one that was sealed"),
        "object-unreadable": Code("error", "a stored object is damaged"),
        "module-missing": Code(
            "error",
            "the metadata or an object names a class that this Python cannot import. Nothing is "
            "imported to find out",
        ),
        "class-refused": Code(
            "error", "a tensor is saved as a subclass that is not one of torch's safe globals"
        ),
        "device-missing": Code(
            "error", "an object holds tensors on a device that this machine lacks"
        ),
        "format-unloadable": Code(
            "error",
            "torch's reader cannot take it: torch 1.13, `SerializationFormat.SAFETENSORS`, an "
            "extension, another framework's records, safetensors at a URL",
            "warning",
        ),
        "reader-needed": Code("warning", "`dcp.load` needs another storage reader for this format"),
        "key-conflict": Code(
            "error", "safetensors files disagree about a key, in the index or outside it"
        ),
        "rank-local-save": Code("warning", "each rank sees only what it wrote"),
        "rank-metadata-missing": Code(
            "error", "a rank-local save has no readable metadata for this rank"
        ),
        "metadata-stale": Code(
            "error",
            "an older `.metadata` hides a rank-local save. A warning if it is not older",
            "warning",
        ),
        "nested-stateful": Code(
            "error",
            "a module, optimizer or Stateful below the top level, which torch does not call",
        ),
        "non-string-key": Code(
            "error",
            'an object under a key such as `0` is loaded under `"0"` instead. Info if it has the '
            "saved value already",
            "info",
        ),
        "object-replaced": Code("warning", "tensors in a tuple are replaced, not filled"),
        "target-invalid": Code(
            "error",
            "torch cannot load into this: `Partial` or lone strided placements, sparse, nested, "
            "expanded or lazy tensors, colliding keys, mappings that are no dicts, a "
            "`state_dict()` that raises, or whatever else makes the rehearsal raise",
        ),
        "meta-target": Code("info", "meta tensors are judged as if they were allocated"),
        "bare-target": Code("info", "`dcp.load` takes a dict, and not this object itself"),
    }
)
