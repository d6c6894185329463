"""Tensors of another shape than the target's, with the likely reason, and heads that are absent.

`search.py` asks for these last, when it knows what the rename and the other edits account for.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from itertools import accumulate
from math import ceil, prod
from operator import mul
from typing import NamedTuple

from dcp_inspect.keys.matching import Shape
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.repair.operations import (
    AppendZeros,
    Conversion,
    Copy,
    Edit,
    KeepRows,
    Permute,
    Reshape,
    Step,
)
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
    conversion: Conversion | None = None


def shape_edits(load: Load, misfits: Mapping[str, str]) -> Iterator[Edit]:
    """Each tensor of another shape than the target's. `misfits` are those under other names."""
    sources = {key: key for key in load.matched} | dict(misfits)
    differing = []
    for key, source in sources.items():
        old, new = load.shape(source), load.wanted[key].shape
        if old is not None and new is not None and old != new:
            differing.append((key, old, new))
    if not differing:
        return
    vocabularies, squares = _vocabulary_sizes(load), _square_matrices(load)
    for key, old, new in differing:
        is_vocabulary = False
        if old and (_EMBEDDING.search(key) or _HEAD.search(key)):
            is_vocabulary = old[0] in vocabularies or "lm_head" in key
        cause, advice, conversion = _cause(load, old, new, is_vocabulary)
        if conversion == Permute((1, 0)) and squares:
            advice = (
                f"If {some(squares, 2)} is transposed too, which a square cannot show, add that."
            )
        saved = load.source[sources[key]]
        if sources[key] == key:
            where, written = "", saved
        else:
            where, written = f" under {quoted(saved)},", key
        reason = (
            f"{quoted(key)} is saved{where} as {shape_text(old)} and the target's is "
            f"{shape_text(new)}. {cause}."
        )
        step = Step(conversion, [saved, written]) if conversion else None
        yield Edit("shape-mismatch", [key], [sources[key]], reason, advice, step)


def _vocabulary_sizes(load: Load) -> set[int]:
    sizes = set()
    for tensor in load.index.tensors.values():
        if len(tensor.shape) == 2 and _EMBEDDING.search(tensor.key):
            sizes.add(tensor.shape[0])
    return sizes


def _square_matrices(load: Load) -> list[str]:
    squares = []
    for key in load.matched:
        shape = load.shape(key) or ()
        if len(shape) == 2 and shape[0] == shape[1] > 1:
            squares.append(key)
    return squares


def _cause(load: Load, old: Shape, new: Shape, is_vocabulary: bool) -> _Cause:
    """Only what shapes or names bear out."""
    if _squeezed(old) == _squeezed(new):
        return _Cause("Likely reason: dimensions of size 1 were added or removed", "", Reshape(new))
    if sorted(old) == sorted(new):
        reason = "Likely reason: it is transposed"
        if len(set(old)) < len(old):
            return _Cause(reason, "Find out which dimensions moved.")
        return _Cause(reason, "", Permute(tuple(old.index(length) for length in new)))
    if _only_merges_dimensions(old, new) or _only_merges_dimensions(new, old):
        advice = "They keep the elements in order."
        return _Cause("Likely reason: it is reshaped", advice, Reshape(new))
    if len(old) == len(new):
        changed = [dim for dim in range(len(old)) if old[dim] != new[dim]]
        if len(changed) == 1:
            return _cause_in_one_dimension(load, old, new, changed[0], is_vocabulary)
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


def _squeezed(shape: Shape) -> list[int]:
    return [length for length in shape if length != 1]


def _only_merges_dimensions(fine: Shape, coarse: Shape) -> bool:
    """As from 2×3×4 to 6×4, but not from 4×6 to 3×8."""
    fine_cuts, coarse_cuts = set(accumulate(fine, mul)), set(accumulate(coarse, mul))
    return prod(fine) == prod(coarse) and coarse_cuts <= fine_cuts


def _is_share(part: int, whole: int) -> bool:
    """Whether an even split over some number of ranks gives that part."""
    if not 0 < part < whole:
        return False
    ranks = ceil(whole / part)
    return ceil(whole / ranks) == part


def _cause_in_one_dimension(
    load: Load, old: Shape, new: Shape, dim: int, is_vocabulary: bool
) -> _Cause:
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
        return _Cause(reason, advice, KeepRows(small))
    advice = "They take new tokens to come last, and fill their rows with zeros."
    return _Cause(reason, advice, AppendZeros((large - small, *old[1:])))


def head_edits(load: Load, destinations: Mapping[str, str], made: Set[str]) -> Iterator[Edit]:
    """A model whose head is its embedding may save the two as one. Other edits fill `made`."""
    filled = {*destinations.values(), *made, *load.target.tie_of}
    heads = []
    for key in load.missing:
        if key not in filled and key.endswith("weight") and _HEAD.search(key):
            heads.append(key)
    if not heads:
        return
    embeddings = defaultdict(list)
    for source, key in destinations.items():
        if _EMBEDDING.search(source) and source.endswith("weight") and key not in made:
            embeddings[load.shape(source)].append(source)
    # An unread tensor of the head's shape may be the head, under another name.
    spare_shapes = {load.shape(key) for key in load.unread if key not in destinations}
    for head in heads:
        shape = load.wanted[head].shape
        if len(embeddings[shape]) != 1 or shape in spare_shapes:
            continue
        (embedding,) = embeddings[shape]
        reason = (
            f"The checkpoint has no {quoted(head)}, but {quoted(embedding)} has its shape, as when "
            "a model that ties the two is saved. The target does not tie them."
        )
        advice = "They copy the embedding to the head, which is right if the saved model tied them."
        step = Step(Copy(), [head, load.source[embedding]])
        yield Edit("weights-tied", [head], [], reason, advice, step)
