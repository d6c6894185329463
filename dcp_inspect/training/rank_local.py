"""What the ranks of a rank-local save must agree on, although torch gives them no collective.

`SealingWriter` calls this. The ranks leave word in their process group's key-value store, so none
waits for another that is still training or writing.
"""

from __future__ import annotations

import json

import torch.distributed as dist

from dcp_inspect.errors import CheckpointError, UsageError
from dcp_inspect.holdings.torch_private import group_store
from dcp_inspect.writing import commits
from dcp_inspect.writing.commits import Save
from dcp_inspect.writing.folders import Folder


def rank_count(group: dist.ProcessGroup | None) -> int:
    """None stands for a save by one process alone."""
    return 1 if group is None else group.size()


def begin(folder: Folder, save_id: str, group: dist.ProcessGroup | None) -> Save:
    """The first rank to arrive begins the save for all. If it cannot, all raise."""
    if group is None:
        return _begin(folder, save_id)
    store = group_store(group)
    # torch ends each save with a barrier, so the arrivals of two saves never mingle.
    count, place = divmod(store.add("dcp_inspect/arrivals", 1) - 1, group.size())
    key = f"dcp_inspect/save/{count}"
    if place == 0:
        try:
            save = _begin(folder, save_id)
        except BaseException as error:
            store.set(key, json.dumps({"error": str(error), "usage": type(error) is UsageError}))
            raise
        store.set(key, json.dumps({"save": save}))
        return save
    word = json.loads(store.get(key))
    if "error" in word:
        raise (UsageError if word["usage"] else CheckpointError)(word["error"])
    return Save(*word["save"])


def _begin(folder: Folder, save_id: str) -> Save:
    save = commits.begin(folder, save_id)
    if save.replaces:
        commits.prepare_joint_commit(folder)
    return save


def is_last_to_finish(save: Save, group: dist.ProcessGroup | None) -> bool:
    """Each rank asks once."""
    if group is None:
        return True
    finished: int = group_store(group).add(f"dcp_inspect/finished/{save.save_id}", 1)
    return finished == group.size()
