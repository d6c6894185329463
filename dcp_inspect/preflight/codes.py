"""The finding codes of preflight."""

from dcp_inspect.findings import Code, Codes

CODES = Codes(
    {
        "key-missing": Code(
            "error",
            "The checkpoint lacks a key of the target. With `allow_partial_load` it is a warning, "
            "unless the tensor is on the meta device.",
            "warning",
        ),
        "rename-needed": Code(
            "error", "Missing keys are there under other names, and `.rename` maps them."
        ),
        "rename-uncertain": Code(
            "warning",
            "`.rename` gives just one module another name. That may really be a new module of the "
            "same shape, such as a fresh head.",
        ),
        "rename-ambiguous": Code("error", "Missing keys have several equally good matches."),
        "nothing-matches": Code("error", "No key would be loaded."),
        "keys-unread": Code(
            "warning",
            "Saved keys would be silently dropped, inside a part of the state that is loaded.",
        ),
        "keys-skipped": Code(
            "info", "The target leaves out whole parts of the saved state, such as an optimizer."
        ),
        "flattening-fallback": Code(
            "error",
            "torch mistakes the checkpoint for one of torch 2.3, and looks for whole dicts in "
            "place of their entries.",
        ),
        "weights-fused": Code(
            "error", "One side has a fused weight, such as `qkv_proj`, and the other has its parts."
        ),
        "weights-stacked": Code(
            "error",
            "One side has experts or layers in one tensor, and the other has them one by one.",
        ),
        "weights-tied": Code(
            "error",
            "The target has its own output head, which was not saved, and the saved embedding has "
            "that shape.",
        ),
        "lora-unmerged": Code(
            "error", "Nothing would read the saved LoRA adapters, so the fine-tune would be lost."
        ),
        "scale-needed": Code("error", "A float8 or int8 weight would be loaded without its scale."),
        "shape-mismatch": Code(
            "error",
            "The shapes differ. The message gives the likely reason, if names or shapes show one.",
        ),
        "kind-mismatch": Code(
            "error", "The key is a tensor on one side and an object on the other."
        ),
        "dtype-narrower": Code(
            "warning", "torch would silently cast to a dtype that can overflow or round."
        ),
        "dtype-wider": Code("info", "torch would cast to a dtype that loses nothing."),
        "dtype-uncastable": Code(
            "error",
            "One side has a quantized or packed dtype, which cannot be cast to the other's.",
        ),
        "tied-conflict": Code(
            "error",
            "Keys share memory in the target, but were saved with different values. It is a "
            "warning if the values could not be compared.",
            "warning",
        ),
        "meta-unfilled": Code(
            "error",
            "A module has a tensor on the meta device that is not in its state dict, such as a "
            "rotary table, so the load will not fill it.",
        ),
        "optimizer-state-unread": Code(
            "error",
            "The target's optimizer has no state to fill. Either it is fresh, or existing "
            "gradients kept torch from creating the state.",
        ),
        "parameter-state-missing": Code(
            "error",
            "No optimizer state was saved for a parameter, because it had no gradient before the "
            "save.",
            "warning",
        ),
        "parameter-state-unread": Code(
            "warning",
            "A parameter is now frozen, so its saved state would be dropped. It is an error if "
            "the parameter is seen to be trainable.",
            "error",
        ),
        "parameter-state-partial": Code(
            "error",
            "A parameter's saved state has other entries than the target's, as with another "
            "optimizer or with `amsgrad`.",
            "warning",
        ),
        "parameter-group-mismatch": Code(
            "error",
            "The parameter groups, or a scheduler's rates, do not fit. They are divided "
            "differently, empty, saved for other parameters, in another order, or flattened on "
            "one side only. It is a warning if parameters merely get other options, or if the "
            "order is in doubt.",
            "warning",
        ),
        "optimizer-numbering": Code(
            "error",
            "One side numbers the parameters and the other names them, and nothing links the two.",
        ),
        "optimizer-state-changed": Code(
            "error",
            "torch's `load_state_dict` would cast the state to its parameter's dtype, or garble a "
            "string. It is a warning for a wider dtype, for single numbers, and if your own code "
            "makes that call.",
            "warning",
        ),
        "optimizer-load-raises": Code(
            "error",
            "torch's `load_state_dict` would raise for this state, for instance because it holds "
            "a numpy array.",
        ),
        "world-size-changed": Code(
            "error",
            "Keys contain a rank's number, and the number of ranks has changed. With more ranks "
            "the load fails, and with fewer it silently drops state.",
            "warning",
        ),
        "region-unfilled": Code(
            "error",
            "No stored shard covers some part of this rank's tensor. It is a warning if the hole "
            "is in another rank's part.",
            "warning",
        ),
        "file-missing": Code(
            "error",
            "A file that this rank needs is absent. This code and the next four are warnings if "
            "only other ranks need the file.",
            "warning",
        ),
        "file-truncated": Code("error", "A file that this rank needs ends too early.", "warning"),
        "lfs-pointer": Code(
            "error", "A file that this rank needs is only a Git LFS pointer.", "warning"
        ),
        "item-mismatch": Code(
            "error", "A file that this rank needs is from another rank or another save.", "warning"
        ),
        "no-storage-entry": Code(
            "error", "The metadata does not say where a shard is stored.", "warning"
        ),
        "corrupt-item": Code(
            "error", "A safetensors header, or the start of a stored tensor, is damaged."
        ),
        "seal-mismatch": Code("error", "A file is not the one that was sealed."),
        "object-unreadable": Code("error", "A stored object is damaged."),
        "module-missing": Code(
            "error",
            "The metadata or an object names a class that this Python cannot import. Nothing is "
            "imported to find that out.",
        ),
        "class-refused": Code(
            "error", "A tensor was saved as a subclass that is not among torch's safe globals."
        ),
        "device-missing": Code(
            "error", "An object holds tensors on a device that this machine lacks."
        ),
        "format-unloadable": Code(
            "error",
            "torch's reader cannot load this checkpoint. It is from torch 1.13, uses "
            "`SerializationFormat.SAFETENSORS` or an extension, has another framework's records, "
            "or is safetensors at a URL.",
            "warning",
        ),
        "reader-needed": Code(
            "warning", "`dcp.load` needs another storage reader for this format."
        ),
        "key-conflict": Code(
            "error", "Safetensors files disagree about a key, whether or not the index names them."
        ),
        "rank-local-save": Code(
            "warning", "The save is rank-local, so each rank will see only what it wrote itself."
        ),
        "rank-metadata-missing": Code(
            "error", "A rank-local save has no readable metadata for this rank."
        ),
        "metadata-stale": Code(
            "error",
            "An older `.metadata` lies beside a rank-local save, and torch would use it. It is a "
            "warning if that file is not older.",
            "warning",
        ),
        "nested-stateful": Code(
            "error",
            "A module, optimizer or other Stateful lies below the top level, where torch does not "
            "call it.",
        ),
        "non-string-key": Code(
            "error",
            'An object under a key such as `0` would be loaded under `"0"` instead. It is only '
            "info if the object already has the saved value.",
            "info",
        ),
        "object-replaced": Code(
            "warning",
            "Tensors inside a tuple would be replaced by new ones, and not filled in place.",
        ),
        "target-invalid": Code(
            "error",
            "torch cannot load into this target. Causes include a `Partial` or a lone strided "
            "placement; sparse, nested, expanded or lazy tensors; keys that collide; mappings "
            "that are not dicts; a `state_dict()` that raises; and anything else that makes the "
            "rehearsal raise.",
        ),
        "meta-target": Code(
            "info", "Tensors on the meta device were judged as if they were allocated."
        ),
        "bare-target": Code(
            "info", "`dcp.load` takes a dict, so this object must be put into one."
        ),
    }
)
