"""What the installed torch can do. A test that needs more skips with the reason given here."""

import inspect
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import default_planner

RANK_LOCAL = "use_collectives" in inspect.signature(dcp.save).parameters
TORCH_2_6 = torch.__version__ < (2, 7)

needs_rank_local = pytest.mark.skipif(not RANK_LOCAL, reason="rank-local saves need torch 2.9")
needs_checkpointable_tensor = pytest.mark.skipif(
    not hasattr(dcp, "CheckpointableTensor"), reason="CheckpointableTensor needs torch 2.14"
)


def skip_on_torch_2_6(lack):
    if TORCH_2_6:
        pytest.skip(f"torch 2.6 {lack}")


def save_alone(state, folder):
    """Save from one rank of a group, which torch 2.6 offers only under the older name."""
    if TORCH_2_6:
        # Later releases let a lone rank save part of a tensor, and those files are wanted here.
        with mock.patch.object(default_planner, "_validate_global_plan", return_value=True):
            dcp.save_state_dict(state, dcp.FileSystemWriter(folder), no_dist=True)
    else:
        dcp.save(state, checkpoint_id=folder, no_dist=True)
