"""What `SealingWriter` says about a save: the warning at its end, and the verdict on request.

Both go by the statistics that were taken while writing, and by the rules in `soundness`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch.distributed.checkpoint import Metadata
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from dcp_inspect.check.report import CheckReport, unopened
from dcp_inspect.check.run import examine
from dcp_inspect.check.values import with_values_judged
from dcp_inspect.compare.recorded import shard_measures
from dcp_inspect.errors import DamageError
from dcp_inspect.formats.dialects import dcp_metadata
from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.names import is_dcp_metadata
from dcp_inspect.formats.seal_file import SealedFile, save_id
from dcp_inspect.soundness.judge import judge_checkpoint
from dcp_inspect.soundness.measures import Measures, ShardMeasures, TensorMeasures
from dcp_inspect.storage.store import FileInfo, Store
from dcp_inspect.training.data_file import PlacedItem
from dcp_inspect.values.reader import Reader


class NotFiniteWarning(RuntimeWarning):
    """A checkpoint was saved with NaN or Inf in its weights or optimizer state."""


class KeyedShard(NamedTuple):
    key: str
    shard: ShardMeasures


def not_finite_shards(
    stored: Sequence[PlacedItem], sealed: SealedFile, rank: int
) -> list[KeyedShard]:
    """Those of one rank's items that hold NaN or Inf."""
    statistics = sealed.statistics
    assert statistics is not None
    is_hit = (statistics["nan"] > 0) | (statistics["inf"] > 0)
    found = []
    for item in stored:
        if item.planned.dtype is not None and is_hit[item.part]:
            shard = shard_measures(statistics[item.part].item(), item.planned.box, rank)
            assert shard is not None
            found.append(KeyedShard(item.planned.key, shard))
    return found


def not_finite_message(
    store: Store, metadata: Metadata, shards: Sequence[KeyedShard]
) -> str | None:
    """None if they do no harm, as in a mask or a best loss so far."""
    if not shards:
        return None
    by_key: dict[str, list[ShardMeasures]] = {}
    for key, shard in shards:
        by_key.setdefault(key, []).append(shard)
    tensors = {}
    for key, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata):
            dtype = dtype_name(entry.properties.dtype)
            tensors[key] = TensorMeasures(tuple(entry.size), dtype, by_key.get(key, ()))
    harmful = []
    for finding in judge_checkpoint(Measures(list(metadata.state_dict_metadata), tensors)):
        if finding.severity == "error" and finding.code in ("nan-values", "inf-values"):
            harmful.append(finding.message)
    if not harmful:
        return None
    return (
        f"{store.quoted()} was saved, but training cannot go on from it. {' '.join(harmful)} "
        "Keep the older steps."
    )


class LatestSave(NamedTuple):
    """What a writer knows of its latest save. With neither field, that has not come far."""

    save_id: str | None = None  # once this rank has written its data
    metadata_before: Mapping[str, FileInfo] | None = None  # if another process makes the save

    def has_written(self, index: Index) -> bool:
        if self.metadata_before is not None:
            return metadata_files(index.listing) != self.metadata_before
        return self.save_id is not None and self.save_id == save_id(index)


def metadata_files(files: Mapping[str, FileInfo]) -> dict[str, FileInfo]:
    return {name: info for name, info in files.items() if is_dcp_metadata(name)}


def verdict(store: Store, latest: LatestSave) -> CheckReport:
    """A quick check against the seal, and the judgement of the values."""
    listing = store.list()
    try:
        index = dcp_metadata.read(store, listing.files if listing else {}, None)
    except DamageError as error:
        return unopened(error, store.label)
    if not latest.has_written(index):
        message = (
            f"The checkpoint in {store.quoted()} is not from this writer's latest save, which has "
            "failed, is still running or has not begun. Keep the older steps."
        )
        return unopened(DamageError(message, "metadata-unfinished"), store.label)
    diagnosis = examine(Reader(store, index))
    outcome = with_values_judged(diagnosis, None)
    return CheckReport(replace(outcome, title=f"verdict on {store.label}"), diagnosis)
