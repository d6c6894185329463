"""`SealingWriter`, the storage writer that a training loop gives to `dcp.save`.

torch calls it in this order: `set_up_storage_writer` on every rank, `prepare_global_plan` on the
coordinator, `write_data` on every rank, and `finish` on the coordinator. In a rank-local save, each
rank is its own coordinator. `data_file` writes the bytes, and `writing.commits` makes them count.
"""

from __future__ import annotations

import os
import pickle
import uuid
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from dcp_inspect.check.report import CheckReport
from dcp_inspect.formats import recorded
from dcp_inspect.formats.dialects.dcp_metadata import RANKS_ATTRIBUTE
from dcp_inspect.formats.manifest import Manifest
from dcp_inspect.formats.seal_file import Seal, SealedFile
from dcp_inspect.holdings.torch_private import StorageInfo, saving_group
from dcp_inspect.storage.paths import PathLike, store_at
from dcp_inspect.training import rank_local, verdicts
from dcp_inspect.training.data_file import write_data_file
from dcp_inspect.training.recording import reported_layouts
from dcp_inspect.training.verdicts import KeyedShard, LatestSave, NotFiniteWarning
from dcp_inspect.writing import commits, dcp_metadata
from dcp_inspect.writing.commits import Save
from dcp_inspect.writing.folders import Folder, folder_of


@dataclass
class _Assignment:
    """What the coordinator tells a rank, in its plan.

    A planner that caches plans gives a rank the same one again, so `save` is cleared once used.
    """

    rank: int
    ranks: int
    save: Save | None


class _RankRecord(NamedTuple):
    """What a rank tells the coordinator. It travels as one more `WriteResult`."""

    save: Save
    file: str
    sealed: SealedFile
    layouts: str
    not_finite: list[KeyedShard]


class SealingWriter(StorageWriter):
    """A storage writer whose saves are sealed, measured and atomic. Stock torch loads them.

    While the bytes pass it records a checksum for each item, the layouts, and each shard's
    statistics. A save that is killed or fails leaves an earlier checkpoint at the path whole.
    NaN or Inf in weights or optimizer state is saved, with a warning.

    `path` is a folder or an fsspec URL, and `storage_options` go to fsspec. With
    `sync_files=False`, a save does not wait for the disk, so a power cut may damage both the new
    checkpoint and the one that it replaces.

        writer = di.SealingWriter("run/step-100")
        dcp.save(state, storage_writer=writer)      # or dcp.async_save
        writer.verdict().ok
    """

    def __init__(
        self,
        path: PathLike,
        *,
        storage_options: Mapping[str, Any] | None = None,
        sync_files: bool = True,
    ) -> None:
        self._storage_options = storage_options
        self._sync_files = sync_files
        self._store = store_at(path, storage_options)
        self._save_id = ""
        self._next_save_id = str(uuid.uuid4())
        self._is_coordinator = False
        self._is_rank_local = False
        self._rank = 0
        self._own_file = ""
        self._latest = LatestSave()

    def __getstate__(self) -> dict[str, Any]:
        """`async_save` sends a copy to its process, so only the folder can show how that ends."""
        before = verdicts.metadata_files(self._folder().files())
        self._latest = LatestSave(metadata_before=before)
        # Each copy makes one save, and no two saves may share an id.
        return {**vars(self), "_next_save_id": str(uuid.uuid4())}

    @property
    def checkpoint_id(self) -> str:
        """The folder or URL that it saves to, without credentials."""
        return self._store.location

    def verdict(self) -> CheckReport:
        """Whether this writer's latest save is finished, whole and holds sound values.

        Ask once the save has returned, on any rank. It reads the seal, and none of the tensors
        that were measured during the save.
        """
        return verdicts.verdict(self._store, self._latest)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """torch asks this. Any path or URL will do."""
        return bool(os.fspath(checkpoint_id))

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """torch calls this if a save is given a `checkpoint_id`, which takes the path's place."""
        if checkpoint_id and os.fspath(checkpoint_id) != self.checkpoint_id:
            self._store = store_at(checkpoint_id, self._storage_options)

    def storage_meta(self) -> StorageMeta:
        """torch hands this to the planner, just before it sets the writer up."""
        return StorageMeta(checkpoint_id=self._store.label, save_id=self._next_save_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """torch calls this on every rank. From 2.9 on, `kwargs` tell of a rank-local save."""
        self._is_rank_local = not kwargs.get("use_collectives", True)
        self._is_coordinator = is_coordinator or self._is_rank_local
        self._rank = kwargs.get("rank", 0)
        self._save_id, self._next_save_id = self._next_save_id, str(uuid.uuid4())
        self._latest = LatestSave()

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """torch calls this on every rank. The `plan` needs no change."""
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """torch calls this on the coordinator with the ranks' `plans`, before any rank writes."""
        folder = self._folder()
        if self._is_rank_local:
            group = saving_group()
            save = rank_local.begin(folder, self._save_id, group)
            self._local_assignment = _Assignment(self._rank, rank_local.rank_count(group), save)
            return plans
        save = commits.begin(folder, self._save_id)
        # A plan that is not usable stands for one that its rank has cached.
        if not all(getattr(plan, "usable", True) for plan in plans):
            commits.announce(folder, save)
        return [
            replace(plan, storage_data=_Assignment(rank, len(plans), save))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """torch calls this on every rank, to write the items of `plan`, which `planner` holds."""
        folder = self._folder()
        folder.make()  # ranks may write to disks of their own
        assignment = self._local_assignment if self._is_rank_local else plan.storage_data
        rank = assignment.rank
        save = assignment.save or commits.announced(folder)
        if save is None:
            save = Save(self._save_id, commits.next_number(folder.files()))
        assignment.save = None

        self._own_file = commits.unused_data_file(folder, rank, save.number)
        layouts = reported_layouts(getattr(planner, "state_dict", {}), self._is_coordinator)
        heading = Manifest(
            save.save_id, rank, assignment.ranks, self._is_rank_local, [], {}, layouts
        )
        stored, sealed = write_data_file(folder, self._own_file, plan, planner, heading)
        self._latest = LatestSave(save.save_id)

        results = []
        for item in stored:
            place = StorageInfo(self._own_file, item.offset, item.length)
            results.append(WriteResult(item.request.index, item.length, place))
        not_finite = verdicts.not_finite_shards(stored, sealed, rank)
        record = _RankRecord(save, self._own_file, sealed, layouts, not_finite)
        results.append(WriteResult(MetadataIndex(""), 0, record))
        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """torch calls this on the coordinator, with the `metadata` and the ranks' `results`."""
        records: list[_RankRecord] = []
        metadata.storage_data = {}
        for results_of_rank in results:
            for result in results_of_rank:
                if isinstance(result.storage_data, _RankRecord):
                    records.append(result.storage_data)
                else:
                    metadata.storage_data[result.index] = result.storage_data
        self._commit(metadata, records)

        # Last, so that the checkpoint is saved even where warnings are turned into errors.
        shards = [shard for record in records for shard in record.not_finite]
        message = verdicts.not_finite_message(self._store, metadata, shards)
        if message is not None:
            warnings.warn(message, NotFiniteWarning, stacklevel=2)

    def _commit(self, metadata: Metadata, records: Sequence[_RankRecord]) -> None:
        folder, save = self._folder(), records[0].save
        metadata.version = dcp_metadata.VERSION
        metadata.storage_meta = StorageMeta(checkpoint_id=self._store.label, save_id=save.save_id)
        setattr(metadata, recorded.ATTRIBUTE, recorded.merge(one.layouts for one in records))
        files = {record.file: record.sealed for record in records}
        if not self._is_rank_local:
            setattr(metadata, RANKS_ATTRIBUTE, len(records))
            seal = Seal(save.save_id, files, len(records))
            commits.commit(folder, pickle.dumps(metadata), seal, self._own_file)
            return
        group = saving_group()
        seal = Seal(save.save_id, files, rank_local.rank_count(group))
        if not save.replaces:
            commits.commit_rank(folder, self._rank, pickle.dumps(metadata), seal)
            return
        commits.stage_rank(folder, self._rank, pickle.dumps(metadata), seal)
        if rank_local.is_last_to_finish(save, group):
            commits.commit_ranks_together(folder, save)

    def _folder(self) -> Folder:
        return folder_of(self._store, self._sync_files)
