"""Tell from `config.json` whether a per-rank safetensors save has lost its last ranks.

Such shards record neither the world size nor a tensor's full shape, so without the last rank's file
every tensor just looks shorter. A Hugging Face configuration gives the true shapes of the commonest
weights. A model may also differ from its configuration on purpose, so a shortfall counts only if
it is what an even split over more ranks would leave, in sizes that no one edit changes together.
`safetensors_files.read` calls `compare_with_config`.
"""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from dcp_inspect import limits
from dcp_inspect.errors import DamageError
from dcp_inspect.formats.index import Index, TensorEntry
from dcp_inspect.storage.store import Store
from dcp_inspect.wording import quoted, shape_text

_CONFIG = "config.json"
_NORMS = r"ln_[12f]|\w*layer_?norm|LayerNorm|model\.norm"
_EMBEDDINGS = r"embed_tokens|embed_in|embed_out|wte|word_embeddings|shared|lm_head"
_DIMENSIONS_OF_WEIGHTS = [
    (re.compile(rf"(^|\.)({modules})\.weight$"), dimensions)
    for modules, dimensions in (
        (r"[qk]_\w*norm|kv_a_layernorm", ()),  # norms within attention, of other widths
        (_NORMS, ("hidden",)),
        (_EMBEDDINGS, ("vocabulary", "hidden")),
        (r"q_proj", ("queries", "hidden")),
        (r"[kv]_proj", ("keys", "hidden")),
        (r"o_proj|out_proj", ("hidden", "queries")),
        (r"mlp\.(gate|up)_proj|fc1", ("feed-forward", "hidden")),
        (r"mlp\.down_proj|fc2", ("hidden", "feed-forward")),
    )
]
_OTHER_TOWER = re.compile(r"vision|visual|audio|projector")
_LAYER = re.compile(r"\.(?:layers?|h|blocks?)\.([0-9]{1,6})\.")


class Comparison(NamedTuple):
    is_complete: bool = False  # all weights that it gives sizes for are here in full
    loss: str | None = None  # the evidence that ranks are absent
    doubt: str | None = None  # the same, where pruning would explain it too


class _Weight(NamedTuple):
    tensor: TensorEntry
    dimensions: tuple[str, ...]
    expected: tuple[int, ...]

    def piece(self, dim: int) -> int:
        """The length that each rank but the last has."""
        return int(self.tensor.chunks.sizes[:, dim].max(initial=0))

    def is_split_over(self, dim: int, ranks: int) -> bool:
        return self.piece(dim) == -(-self.expected[dim] // ranks)

    @property
    def cut_dims(self) -> list[int]:
        return [dim for dim, size in enumerate(self.tensor.shape) if self.piece(dim) < size]

    @property
    def short_dim(self) -> int | None:
        """The one dimension that differs, if it is shorter by whole pieces."""
        shape = self.tensor.shape
        differing = [dim for dim in range(len(shape)) if shape[dim] != self.expected[dim]]
        if len(differing) != 1:
            return None
        (dim,) = differing
        is_short = 0 < shape[dim] < self.expected[dim] and self.piece(dim) > 0
        return dim if is_short and shape[dim] % self.piece(dim) == 0 else None


def compare_with_config(store: Store, index: Index) -> Comparison:
    config = _read_config(store, index)
    weights = _known_weights(index, _sizes(config))
    whole = [weight for weight in weights if weight.tensor.shape == weight.expected]
    if len(whole) == len(weights):
        return Comparison(is_complete=bool(weights) and _has_last_layer(index, config))
    short = []
    for weight in weights:
        dim = weight.short_dim
        if dim is not None:
            short.append((weight, dim))

    # With replicas, or with several files for each rank, a lost file shortens only some weights.
    # A pruned weight would have smaller pieces than a whole one, and not fewer of the same.
    whole_cuts = set()
    for weight in whole:
        whole_cuts |= {(weight.dimensions, dim, weight.piece(dim)) for dim in weight.cut_dims}
    for weight, dim in short:
        if (weight.dimensions, dim, weight.piece(dim)) in whole_cuts:
            return Comparison(loss=_evidence(weight, "other weights of that shape are whole"))

    doubt = None
    for ranks in sorted({-(-weight.expected[dim] // weight.piece(dim)) for weight, dim in short}):
        fitting = [(weight, dim) for weight, dim in short if weight.is_split_over(dim, ranks)]
        unexplained = len(weights) - len(whole) - len(fitting)
        if len(fitting) < unexplained or _has_other_split(whole, ranks):
            continue
        sizes = {weight.dimensions[dim] for weight, dim in fitting}
        if len(sizes - {"keys"}) < 2:
            continue
        evidence = _evidence(fitting[0][0], f"the others are short too, as if split {ranks} ways")
        # Pruning takes heads and feed-forward units, which is just what tensor parallelism cuts.
        if "hidden" in sizes or sizes >= {"vocabulary", "queries", "feed-forward"}:
            return Comparison(loss=evidence)
        doubt = evidence
    return Comparison(doubt=doubt)


def _has_other_split(whole: list[_Weight], ranks: int) -> bool:
    """A weight that is whole in fewer pieces shows that there were no more ranks."""
    for weight in whole:
        if any(not weight.is_split_over(dim, ranks) for dim in weight.cut_dims):
            return True
    return False


def _evidence(weight: _Weight, others: str) -> str:
    return (
        f"{quoted(weight.tensor.key)} reaches only {shape_text(weight.tensor.shape)} of the "
        f"{shape_text(weight.expected)} that {_CONFIG} gives, and {others}"
    )


def _read_config(store: Store, index: Index) -> dict[str, Any]:
    """That of the language model. It is empty if there is none to go by."""
    listing = index.listing
    if _CONFIG not in listing:
        store, folder = store.parent()
        # There torch puts the shards of a model that it will consolidate.
        above = store.list() if folder == "sharded" else None
        listing = above.files if above else {}
    if _CONFIG not in listing or listing[_CONFIG].size > limits.HEADER_BYTES:
        return {}
    try:
        config = json.loads(store.read(_CONFIG, 0, listing[_CONFIG].size))
    except (DamageError, ValueError, RecursionError):
        return {}  # a deep check reports a damaged side file
    if isinstance(config, dict) and isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    return config if isinstance(config, dict) else {}


def _setting(config: dict[str, Any], *spellings: str) -> int:
    """0 if it is not given."""
    for name in spellings:
        value = config.get(name)
        if type(value) is int and 0 < value < limits.NUMEL:
            return value
    return 0


def _sizes(config: dict[str, Any]) -> dict[str, int]:
    hidden = _setting(config, "hidden_size", "n_embd", "d_model")
    heads = _setting(config, "num_attention_heads", "n_head")
    head_size = _setting(config, "head_dim") or (hidden // heads if heads else 0)
    return {
        "hidden": hidden,
        "vocabulary": _setting(config, "vocab_size"),
        "queries": heads * head_size,
        "keys": (_setting(config, "num_key_value_heads") or heads) * head_size,
        "feed-forward": _setting(config, "intermediate_size", "ffn_dim"),
    }


def _known_weights(index: Index, sizes: dict[str, int]) -> list[_Weight]:
    weights: list[_Weight] = []
    if not sizes["hidden"]:
        return weights
    for key, tensor in index.tensors.items():
        if _OTHER_TOWER.search(key):
            continue
        dimensions = next((dims for rule, dims in _DIMENSIONS_OF_WEIGHTS if rule.search(key)), ())
        expected = tuple(sizes[name] for name in dimensions)
        if dimensions and all(expected) and len(expected) == len(tensor.shape):
            weights.append(_Weight(tensor, dimensions, expected))
    return weights


def _has_last_layer(index: Index, config: dict[str, Any]) -> bool:
    """A pipeline's last rank holds whole layers, whose loss shortens no tensor."""
    count = _setting(config, "num_hidden_layers", "n_layer", "num_layers")
    matches = filter(None, map(_LAYER.search, index.tensors))
    return any(int(match[1]) == count - 1 for match in matches)
