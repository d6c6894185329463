"""The sets of names that one model's weights may go by. `fitting` tries each on a checkpoint.

A training job saves the names that the model has in memory. Those on disk may differ: transformers
stacks a layer's experts as it loads them, for example. A checkpoint that was made from the base's
files, or by an older release, has the names on disk.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from dcp_inspect.export.hugging_face.architecture import Architecture
from dcp_inspect.export.hugging_face.base_folder import BaseFolder, TensorSpec

HEAD = "lm_head.weight"
# Older releases saved these, and every release computes them afresh.
COMPUTED = re.compile(
    r".*\.(inv_freq|(cos|sin)_cached|position_ids|masked_bias|att(n|ention)\.bias|_extra_state)"
)
EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|shared)\.weight"
)


@dataclass(frozen=True)
class Naming:
    kind: Literal["in memory", "as saved", "base files"]
    weights: Mapping[str, TensorSpec]
    tied_to: Mapping[str, str]
    """Names that need not be stored, each with the name that is."""
    never_saved: Collection[str] = ()
    respelled: Callable[[str], str] = str
    """Gives today's name for one that an older release of transformers had."""


def in_memory(model: Architecture) -> Naming:
    return Naming(
        "in memory", model.weights, model.tied_to, model.never_saved, model.name_in_memory
    )


def as_saved(model: Architecture) -> Naming:
    tied_to = {}
    for name, kept in model.tied_to.items():
        tied_to[model.saved_name(name)] = model.saved_name(kept)
    return Naming("as saved", model.saved_weights, tied_to, model.never_saved)


def of_base_files(base: BaseFolder) -> Naming:
    """It needs no transformers, but knows no tie other than that of the head to the embedding."""
    weights = {name: spec for name, spec in base.tensors.items() if not COMPUTED.fullmatch(name)}
    embeddings = [name for name in weights if EMBEDDING.fullmatch(name)]
    heads = [name for name in weights if name == HEAD or name.endswith(f".{HEAD}")]
    if not embeddings or not base.config.get("tie_word_embeddings", not heads):
        return Naming("base files", weights, {})
    head = heads[0] if heads else HEAD
    weights.setdefault(head, weights[embeddings[0]])
    return Naming("base files", weights, {head: embeddings[0]})


def base_files_fit_their_config(base: BaseFolder, model: Architecture) -> bool:
    """Not if config.json was edited, say for more layers, and the old weights were left."""
    saved = as_saved(model)
    for name, spec in saved.weights.items():
        if name in saved.tied_to or name in saved.never_saved or model.may_be_absent(name):
            continue
        stored = base.tensors.get(name) or base.tensors.get(name.removeprefix(model.trunk_prefix))
        if stored is None or stored.shape != spec.shape:
            return False
    return True
