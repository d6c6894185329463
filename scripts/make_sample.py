"""Train a tiny transformer with FSDP2 x tensor parallelism on 8 ranks, and save `di.sample()`.

Run it from the repository root: python scripts/make_sample.py
"""

import os
import shutil
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import dcp_inspect as di

VOCABULARY, WIDTH, HIDDEN, HEAD_WIDTH, LAYERS, STEPS = 50, 16, 32, 4, 2, 20
FOLDER = "sample_checkpoint"


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            project(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for project in (self.wq, self.wk, self.wv)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn = Attention()
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attn(functional.rms_norm(x, [WIDTH]))
        return x + self.down(functional.gelu(self.up(functional.rms_norm(x, [WIDTH]))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.layers(self.embed(tokens))))


def train_and_save() -> None:
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp"))
    model = Transformer()
    plan = {f"layers.*.{name}": ColwiseParallel() for name in ("attn.w[qkv]", "up")}
    plan |= {f"layers.*.{name}": RowwiseParallel() for name in ("attn.wo", "down")}
    parallelize_module(
        model, mesh["tp"], plan | {"head": ColwiseParallel(output_layouts=Replicate())}
    )
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    batches = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
    for _ in range(STEPS):
        # The task is to count upwards.
        tokens = (
            torch.randint(VOCABULARY, (4, 1), generator=batches) + torch.arange(9)
        ) % VOCABULARY
        functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model_state, optimizer_state = get_state_dict(model, optimizer)
    state = {"model": model_state, "optimizer": optimizer_state, "step": STEPS}
    dcp.save(state, checkpoint_id=FOLDER)


if __name__ == "__main__":
    # DCP pickles the path that it is given, so it stays relative.
    os.chdir(Path(__file__).parents[1] / "dcp_inspect")
    shutil.rmtree(FOLDER, ignore_errors=True)
    di.launch(train_and_save, 8, device="cpu")
