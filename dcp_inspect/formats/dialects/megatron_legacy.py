"""Megatron's `mp_rank_*` folders are refused: their files do not say how tensors were split."""

from collections.abc import Mapping

from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats.index import Index
from dcp_inspect.storage.store import FileInfo, Store

IS_FIRM = False


def owns(name: str) -> bool:
    return name in ("model_optim_rng.pt", "model_rng.pt", "distrib_optim.pt")


def read(store: Store, listing: Mapping[str, FileInfo], chosen: str | None) -> Index:
    raise UnsupportedError(
        f"{store.quoted()} is part of a legacy Megatron checkpoint, whose mp_rank_* folders each "
        "hold one tensor or pipeline parallel rank's part. The files do not record how tensors "
        "were split, so they cannot be joined here. Load it in Megatron, and save it with "
        "--ckpt-format torch_dist."
    )
