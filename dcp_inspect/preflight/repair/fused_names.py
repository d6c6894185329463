"""How the name of a fused weight spells its parts: `qkv_proj` is `wq`, `k_proj` and `to_v`.

`joins.py` asks which of a weight's neighbours on the other side its name stands for.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

INTERLEAVED_BY_HEAD = ("query_key_value", "linear_qkv")  # GPT-NeoX, BLOOM, Falcon and Megatron

_FILLER = re.compile(r"proj(ection)?|linear|lin|layer|dense|to|and|w")
_W_PREFIX = re.compile(r"w([qkv]+|[0-9]+)")
_SHORT = {"query": "q", "key": "k", "value": "v"}
_SYNONYMS = {
    "1": "gate",
    "2": "down",
    "3": "up",
    "13": "gateup",
    "fc1": "gateup",
    "cattn": "qkv",
    "in": "qkv",
}


def parts_named_by(whole: str, candidates: Sequence[str]) -> list[str]:
    """The candidates that the name `whole` is made of, in its order. Empty if there are none."""
    for meaning in _meanings(whole):
        parts = _spelled_by(meaning, candidates)
        if parts:
            return parts
    return []


def _meanings(name: str) -> list[str]:
    """'q' for `wq`, `q_proj`, `to_q` and `query`."""
    core = ""
    for piece in name.lower().split("_"):
        if _W_PREFIX.fullmatch(piece):
            core += piece[1:]
        elif not _FILLER.fullmatch(piece):
            core += _SHORT.get(piece, piece)
    if core in _SYNONYMS:
        return [core, _SYNONYMS[core]]
    return [core or name]


def _spelled_by(text: str, names: Sequence[str]) -> list[str]:
    """The names whose meanings, one after another, make `text`."""
    for name in names:
        for meaning in _meanings(name):
            if text == meaning:
                return [name]
            if text.startswith(meaning):
                others = [other for other in names if other != name]
                rest = _spelled_by(text[len(meaning) :], others)
                if rest:
                    return [name, *rest]
    return []
