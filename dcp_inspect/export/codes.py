"""The findings of an export. It raises when it fails, so none is an error."""

from dcp_inspect.findings import Code, Codes

CODES = Codes(
    {
        "key-left-out": Code(
            "warning",
            "a salvage could not read this key. `.left_out` has the cause: a code of `check`, "
            "`copies-differ` or `unsupported`",
        ),
        "keys-unknown": Code(
            "warning", "a salvage met lost metadata, so keys may be missing that cannot be listed"
        ),
        "source-damaged": Code("warning", "the source has faults that did not touch this export"),
        "cast-overflow": Code("warning", "values of this key did not fit `dtype`"),
        "step-counter-cast": Code(
            "warning", "an optimizer's `step` tensors were cast to a dtype that rounds large counts"
        ),
        "scale-not-applied": Code(
            "warning", "a quantized weight was cast, or exported without the scale that it needs"
        ),
        "optimizer-misfit": Code(
            "warning",
            "optimizer state names a parameter that the export lacks, or has another shape than it",
        ),
        "param-group-emptied": Code(
            "warning", "the selection leaves a parameter group without parameters"
        ),
        "weights-left-out": Code(
            "warning",
            "with `like`, the base model has no place for these tensors, such as another task's "
            "head",
        ),
        "weights-untied": Code(
            "warning",
            "with `like`, weights that the base ties differ, so both were kept",
        ),
        "vocabulary-resized": Code(
            "warning",
            "with `like`, the model has another number of tokens than the base, whose tokenizer "
            "the export has",
        ),
        "settings-differ": Code(
            "warning",
            "with `like`, the checkpoint's own config.json or its stored rotary frequencies "
            "disagree with the base's configuration",
        ),
        "float32-weights-unknown": Code(
            "warning",
            "with `like` and `dtype`, neither transformers nor the base's files could say which "
            "weights must stay in float32",
        ),
        "object-as-bytes": Code(
            "warning", "the torch format holds this object as its stored bytes"
        ),
        "object-needs-trust": Code(
            "warning", "this object makes the file need `weights_only=False`"
        ),
        "load-runs-code": Code(
            "warning",
            "this object holds a function that runs commands or touches files, or could not be "
            "followed. One that a load would call is exported only with `allow_code=True`",
        ),
        "framework-metadata-left-out": Code(
            "warning", "Megatron's additions to `.metadata` were not carried over"
        ),
        "misleading-name": Code("warning", "the destination's suffix belongs to another format"),
        "load-imports": Code("info", "the foreign classes that a load of a `dcp` export imports"),
        "objects-left-out": Code("info", "objects that safetensors cannot hold"),
        "side-files-left-out": Code("info", "files beside the checkpoint that were not copied"),
        "unfinished-export": Code(
            "info", "the work folder of a killed or running export lies beside the destination"
        ),
    }
)
