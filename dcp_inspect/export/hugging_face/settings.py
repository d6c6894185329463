"""Looks for signs that a model was trained with other settings than the base's.

A setting such as rope's base changes what the model computes, and no weight's shape shows it. A
checkpoint may still tell: by a config.json of its own, or by rotary frequencies that it stored.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from dcp_inspect.errors import CheckpointError
from dcp_inspect.export.codes import CODES
from dcp_inspect.export.hugging_face import configuration
from dcp_inspect.export.hugging_face.architecture import Architecture, UnknownArchitecture
from dcp_inspect.export.hugging_face.base_folder import CONFIG, parsed_config
from dcp_inspect.export.hugging_face.configuration import Config
from dcp_inspect.findings import Finding
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import printable, quoted

# Settings that change no output of a model in evaluation mode, or that the export sets itself.
_IMMATERIAL = re.compile(
    r"_.*|.*(drop|dtype|token_id|version|initializer|loss|label|jitter|output_|return_dict).*"
    r"|use_cache|architectures|tie_word_embeddings|gradient_checkpointing|problem_type"
)
_FIX = "If the job changed them, give a base with the config.json that it trained with."
_ROUNDING = 0.01  # frequencies are often stored in bfloat16


def differing_settings(
    reader: Reader,
    unused: Iterable[str],
    rank: int | None,
    config: Config,
    model: Architecture | None,
) -> Iterator[Finding]:
    """`unused` has the checkpoint's keys that the model will not load."""
    differences = _differences_from_saved_config(reader, config, model)
    if differences:
        message = (
            f"The {CONFIG} beside the checkpoint differs from the base's, which the export has: "
            f"{'; '.join(differences[:5])}. The export may compute something else."
        )
        yield CODES.finding("settings-differ", message, _FIX)
    # One is enough, since every layer has the same.
    stored = next((key for key in unused if key.endswith("rotary_emb.inv_freq")), None)
    if stored and model and _frequencies_differ(reader, stored, rank, model):
        message = (
            f"{quoted(stored)} is not what the base's rope settings give. transformers computes "
            "it from those, so the export computes something else than the model that was saved."
        )
        yield CODES.finding("settings-differ", message, _FIX, stored)


def _differences_from_saved_config(
    reader: Reader, config: Config, model: Architecture | None
) -> list[str]:
    if CONFIG not in reader.side_files():
        return []
    try:
        saved = parsed_config(reader.side_file(CONFIG, True), CONFIG)
        if saved.get("model_type") != config.get("model_type"):
            return []  # a trainer's own file
        if model:
            # Old and new spellings of one setting compare equal once transformers has read both.
            saved, config = Architecture(saved, None, ()).settings(), model.settings()
    except (CheckpointError, UnknownArchitecture):
        return []
    return list(_differences(configuration.without_quantization(saved), config))


def _differences(saved: Config, base: Config, prefix: str = "") -> Iterator[str]:
    for field, value in saved.items():
        if field not in base or _IMMATERIAL.fullmatch(field) or value == base[field]:
            continue
        if isinstance(value, dict) and isinstance(base[field], dict):
            yield from _differences(value, base[field], f"{prefix}{field}.")
        else:
            ours, theirs = printable(repr(value), 60), printable(repr(base[field]), 60)
            yield f"{quoted(prefix + field)} is {ours}, and not {theirs}"


def _frequencies_differ(reader: Reader, key: str, rank: int | None, model: Architecture) -> bool:
    import torch

    try:
        stored = reader.read([key], rank)[key].float()
    except CheckpointError:
        return False  # it is not exported
    expected = [one for one in model.rotary_frequencies() if one.shape == stored.shape]
    # The absolute tolerance is for float16, whose smallest numbers have few digits.
    matches = [torch.allclose(stored, one.float(), _ROUNDING, 1e-7) for one in expected]
    return bool(matches) and not any(matches)
