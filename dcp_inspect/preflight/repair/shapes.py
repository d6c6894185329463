"""Tensors of another shape than the target's, with the likely reason, and heads that are absent."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Set
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

from dcp_inspect.keys.matching import Shape
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.repair.script import Edit, Statement
from dcp_inspect.wording import quoted, shape_text, some

_EMBEDDING = re.compile(
    r"(?:^|\.)(?:wte|shared|emb|embed(?:dings?)?|embed_(?:tokens|in)|(?:tok|token|word|vocab)s?_emb\w*)"
    r"\.weight\b"
)
_HEAD = re.compile(r"(?:^|\.)(?:lm_head|head|embed_out|output|output_layer)\.(?:weight|bias)\b")
_CONFIGURE = "Build the model with the configuration that was saved."


class _Cause(NamedTuple):
    reason: str
    advice: str = ""
    value: str = ""  # code that makes the right tensor from `saved`


def shape_edits(load: Load, misfits: Mapping[str, str]) -> Iterator[Edit]:
    """Each tensor of another shape than the target's. `misfits` are those under other names."""
    pairs = {**{key: key for key in load.matched}, **misfits}
    shapes = ((key, load.shape(saved), load.wanted[key].shape) for key, saved in pairs.items())
    differing = [
        (k, old, new)
        for k, old, new in shapes
        if old != new and old is not None and new is not None
    ]
    if not differing:
        return
    tensors = load.index.tensors.values()
    vocabularies = {t.shape[0] for t in tensors if len(t.shape) == 2 and _EMBEDDING.search(t.key)}
    squares = [k for k in load.matched if len(s := load.shape(k) or ()) == 2 and s[0] == s[1] > 1]
    for key, old, new in differing:
        saved = load.source[pairs[key]]
        named = _EMBEDDING.search(key) or _HEAD.search(key)
        is_vocabulary = bool(named and old and (old[0] in vocabularies or "lm_head" in key))
        cause, advice, value = _cause(load, old, new, is_vocabulary)
        if value.endswith(".T") and squares:
            advice = (
                f"If {some(squares, 2)} is transposed too, which a square cannot show, add that."
            )
        where = "" if pairs[key] == key else f" under {quoted(saved)},"
        reason = (
            f"{quoted(key)} is saved{where} as {shape_text(old)} and the target's is "
            f"{shape_text(new)}. {cause}."
        )
        code = f"saved = state.pop({{0}})\nstate[{{1}}] = {value}"
        statement = Statement(code, [saved, saved if pairs[key] == key else key]) if value else None
        yield Edit("shape-mismatch", [key], [pairs[key]], reason, advice, statement)


def _cause(load: Load, old: Shape, new: Shape, is_vocabulary: bool) -> _Cause:
    """Only what shapes or names bear out."""
    reshaped = f"saved.reshape({new})"
    if [n for n in old if n != 1] == [n for n in new if n != 1]:
        return _Cause("Likely reason: dimensions of size 1 were added or removed", value=reshaped)
    if sorted(old) == sorted(new):
        reason = "Likely reason: it is transposed"
        if len(set(old)) < len(old):
            return _Cause(reason, "Find out which dimensions moved.")
        order = ".T" if len(old) == 2 else f".permute({tuple(map(old.index, new))})"
        return _Cause(reason, value=f"saved{order}")
    fewer, more = sorted((set(accumulate(shape, mul)) for shape in (old, new)), key=len)
    if prod(old) == prod(new) and fewer <= more:
        return _Cause("Likely reason: it is reshaped", "They keep the elements in order.", reshaped)
    if len(old) == len(new) and sum(map(int.__ne__, old, new)) == 1:
        return _one_dimension(load, old, new, is_vocabulary)
    if old[1:] == new or new[1:] == old:
        return _Cause("That fits layers or experts that are stacked on one side", _CONFIGURE)
    if len(new) == 1 < len(old) and _is_share(new[0], prod(old)):
        reason = "The target's fits a flat shard, as FSDP1's own parameters are"
        return _Cause(reason, "Load into get_model_state_dict(model), which has whole shapes.")
    if len(old) == 1 < len(new) and _is_share(old[0], prod(new)):
        reason = "That fits a flat shard that was saved as if it were the whole"
        advice = "Save again from get_model_state_dict(model), which has whole shapes."
        return _Cause(reason, advice)
    return _Cause("The model may have another size", _CONFIGURE)


def _is_share(part: int, whole: int) -> bool:
    """Whether an even split over some number of ranks gives that part."""
    return 0 < part < whole and -(-whole // -(-whole // part)) == part


def _one_dimension(load: Load, old: Shape, new: Shape, is_vocabulary: bool) -> _Cause:
    dim = next(dim for dim in range(len(old)) if old[dim] != new[dim])
    small, large = sorted((old[dim], new[dim]))
    side = "the checkpoint" if old[dim] == large else "the target"
    if small and large % small == 0:
        more = f"{side} has {large // small:,} times as much along dimension {dim}"
        advice = "Check the configuration. A shard must be a DTensor on both sides."
        if large // small in (load.index.world_size, load.target.world_size):
            return _Cause(f"Likely reason: one side is a rank's local shard, since {more}", advice)
        return _Cause(f"That fits another size, a fused weight or a local shard: {more}", advice)
    more = f"{side} has {large - small:,} more along dimension {dim}"
    if not (is_vocabulary and dim == 0 and large < 2 * small):
        return _Cause(f"Nothing shows why {more}", _CONFIGURE)
    reason = f"Likely reason: a padded or extended vocabulary, as {more}"
    if old[0] == large:
        advice = "They drop the last rows, which must be padding or unused tokens."
        return _Cause(reason, advice, f"saved[:{small}]")
    advice = "They take new tokens to come last, and fill their rows with zeros."
    zeros = f"torch.zeros({(large - small, *old[1:])}, dtype=saved.dtype)"
    return _Cause(reason, advice, f"torch.cat([saved, {zeros}])")


def head_edits(load: Load, destinations: Mapping[str, str], made: Set[str]) -> Iterator[Edit]:
    """A model whose head is its embedding may save the two as one. Other edits fill `made`."""
    filled = {*destinations.values(), *made, *load.target.tied_to}
    heads = [
        k for k in load.missing if k not in filled and k.endswith("weight") and _HEAD.search(k)
    ]
    for head in heads:
        shape = load.wanted[head].shape
        embeddings = [
            saved
            for saved, key in destinations.items()
            if _EMBEDDING.search(saved)
            and saved.endswith("weight")
            and load.shape(saved) == shape
            and key not in made
        ]
        spare = any(load.shape(key) == shape and key not in destinations for key in load.unread)
        if len(embeddings) == 1 and not spare:
            reason = (
                f"The checkpoint has no {quoted(head)}, but {quoted(embeddings[0])} has its shape, "
                "as when a model that ties the two is saved. The target does not tie them."
            )
            statement = Statement("state[{0}] = state[{1}]", [head, load.source[embeddings[0]]])
            advice = (
                "They copy the embedding to the head, which is right if the saved model tied them."
            )
            yield Edit("weights-tied", [head], [], reason, advice, statement)
