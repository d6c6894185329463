"""The findings of an export. It raises when it fails, so none is an error."""

from dcp_inspect.findings import Code, Codes

CODES = Codes(
    {
        "key-left-out": Code(
            "warning",
            "A salvage could not read this key. `.left_out` gives the cause, which is a code of "
            "`check`, `copies-differ` or `unsupported`.",
        ),
        "keys-unknown": Code(
            "warning",
            "Some of the source's metadata is lost, so a salvage may lack keys that cannot even "
            "be listed.",
        ),
        "source-damaged": Code("warning", "The source has damage that did not affect this export."),
        "cast-overflow": Code("warning", "Some values of this key were too large for `dtype`."),
        "step-counter-cast": Code(
            "warning",
            "An optimizer's `step` tensors were cast to a dtype that rounds large counts.",
        ),
        "scale-not-applied": Code(
            "warning",
            "A quantized weight was cast, or was exported without the scale that it needs.",
        ),
        "optimizer-misfit": Code(
            "warning",
            "Optimizer state belongs to a parameter that the export lacks, or has another shape "
            "than its parameter.",
        ),
        "param-group-emptied": Code(
            "warning", "The selected keys leave a parameter group without parameters."
        ),
        "weights-left-out": Code(
            "warning",
            "With `like`, the base model has no place for these tensors, such as the head for "
            "another task.",
        ),
        "weights-untied": Code(
            "warning",
            "With `like`, weights that the base ties have different values, so both were kept.",
        ),
        "vocabulary-resized": Code(
            "warning",
            "With `like`, the model has another number of tokens than the base, but the export "
            "has the base's tokenizer.",
        ),
        "settings-differ": Code(
            "warning",
            "With `like`, the checkpoint's own `config.json` or its stored rotary frequencies "
            "disagree with the base's configuration.",
        ),
        "float32-weights-unknown": Code(
            "warning",
            "With `like` and `dtype`, neither transformers nor the base's files could say which "
            "weights must stay in float32.",
        ),
        "object-as-bytes": Code(
            "warning", "The torch format holds this object as its stored bytes."
        ),
        "object-needs-trust": Code(
            "warning", "Because of this object, the file must be loaded with `weights_only=False`."
        ),
        "load-runs-code": Code(
            "warning",
            "This object holds a function that runs commands or touches files, or could not be "
            "examined in full. If a load would call the function, the object is exported only "
            "with `allow_code=True`.",
        ),
        "framework-metadata-left-out": Code(
            "warning", "What Megatron added to `.metadata` was not carried over."
        ),
        "misleading-name": Code("warning", "The destination's suffix belongs to another format."),
        "load-imports": Code(
            "info",
            "Loading this `dcp` export with torch will import these classes of other libraries.",
        ),
        "objects-left-out": Code(
            "info", "These objects were left out, because safetensors cannot hold objects."
        ),
        "side-files-left-out": Code("info", "These files beside the checkpoint were not copied."),
        "unfinished-export": Code(
            "info", "The work folder of a killed or running export lies beside the destination."
        ),
    }
)
