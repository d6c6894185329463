"""Each target puts bytes in the place of one part of a real checkpoint, and uses the result.

A target says whether all seemed sound, or raises CheckpointError. Anything else is a bug.
"""

import io
import json
import tempfile
import zipfile
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import dcp_inspect as di
from dcp_inspect.catalog.layouts import Layouts
from dcp_inspect.check.recovery.rebuild import index_like
from dcp_inspect.export.writers.splicing import splice
from dcp_inspect.formats import recorded
from dcp_inspect.formats import seal_file as seal
from dcp_inspect.formats.dialects import read_index
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.formats.pickle import runs
from dcp_inspect.storage.memory import MemoryStore
from dcp_inspect.values.chunk import open_chunk
from dcp_inspect.values.objects import decode

DATA = Path(__file__).parents[1] / "tests" / "data"
# Larger tensors are legal, but reading them would only measure the allocator.
MAX_READ_BYTES = 2**24


class Inline(Executor):
    def submit(self, function: Callable[..., Any], /, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*args))
        return future


@cache
def files_of(folder: str) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in (DATA / folder).iterdir() if file.is_file()}


def opened(files: dict[str, bytes]) -> di.Checkpoint:
    store = MemoryStore(files)
    return di.Checkpoint(store, read_index(store, store.list().files))


def use(files: dict[str, bytes]) -> bool:
    return use_checkpoint(opened(files))


def use_checkpoint(ckpt: di.Checkpoint) -> bool:
    repr(ckpt)
    report = ckpt.check(deep=True, executor=Inline())
    repr(report)
    for key in list(ckpt)[:8]:
        tensor = ckpt._index.tensors.get(key)
        with suppress(di.CheckpointError):
            if tensor is not None:
                repr(ckpt.layout(key))
            if tensor is None or tensor.nbytes <= MAX_READ_BYTES:
                ckpt.state_dict([key])
    for name in ckpt._reader.side_files():
        with suppress(di.CheckpointError):
            ckpt.read(name)
    return report.ok and not report.findings["code"].str.startswith("seal").any()


def _index_of(metadata: bytes, patience: int) -> object:
    store = MemoryStore({".metadata": metadata})
    try:
        with mock.patch.object(runs, "PATIENCE", patience):
            index = read_index(store, store.list().files)
    except di.CheckpointError:
        return None
    kinds = [(tensor.shape, tensor.dtype) for tensor in index.tensors.values()]
    items = [index.items(key) for key in index.keys]
    return index.keys, kinds, items, index.paths, index.classes, index.attributes, index.recorded


def assert_runs_change_nothing(metadata: bytes) -> bool:
    """Metadata reads alike with runs as early as possible and with none. Says if it opened."""
    plain = _index_of(metadata, 2**60)
    assert _index_of(metadata, 0) == plain
    return plain is not None


def use_object(data: bytes) -> bool:
    return bool(
        repr(decode(ItemBytes(MemoryStore({"f": data}), Item("key", "f", 0, 0, len(data)))))
    )


def use_pickle(data: bytes) -> bool:
    """Inside an archive with right checksums, which would otherwise stop every mutation."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("a/data.pkl", data)
        archive.writestr("a/data/0", bytes(4096))
    item = Item("key", "f", 0, 0, stream.tell(), (), "float32", (0, 0), (3, 4))
    with suppress(di.CheckpointError):
        chunk = open_chunk(ItemBytes(MemoryStore({"f": stream.getvalue()}), item))
        chunk.read_into(np.empty(item.sizes, np.uint32))
    with suppress(di.CheckpointError):
        splice(ItemBytes(MemoryStore({"f": stream.getvalue()}), item), 0)
    return use_object(stream.getvalue())


def use_recorded(data: bytes) -> bool:
    store = MemoryStore(files_of("formats/recorded_v1"))
    index = replace(read_index(store, store.list().files), recorded=data.decode("latin-1"))
    Layouts(index).describe()
    return bool(recorded.decode(index.recorded or ""))


def use_base_config(data: bytes) -> bool:
    """As the config.json of the folder that `like=` names, which has the weights to export."""
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch, "base")
        _llama_weights().export(base, sync=False)
        (base / "config.json").write_bytes(data)
        report = di.open(base).export(Path(scratch, "out"), like=base, dtype="bfloat16", sync=False)
        repr(report)
        return report.findings.empty


@cache
def _llama_weights() -> di.Checkpoint:
    import torch

    shapes = {"embed_tokens": (6, 4), "norm": (4,)}
    shapes |= {f"layers.0.{norm}_layernorm": (4,) for norm in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (4, 4) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (4, 4) for name in ("gate", "up", "down")}
    return di.open({f"model.{name}.weight": torch.ones(shape) for name, shape in shapes.items()})


def base_config_seeds() -> list[bytes]:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 6,
        "hidden_size": 4,
        "intermediate_size": 4,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "tie_word_embeddings": True,
        "torch_dtype": "float32",
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "quantization_config": {"quant_method": "fp8"},
    }
    return [json.dumps(config).encode()]


def object_seeds() -> list[bytes]:
    ckpt = di.open(DATA / "corpus/single_process_zoo/ckpt")
    items = [ckpt._index.items(key)[0] for key in ckpt]
    stored = [bytes(ItemBytes(ckpt._store, item).read(0, item.file_length)) for item in items]
    return [*stored, files_of("corpus/megatron_0_16/ckpt")["common.pt"]]


def pickle_seeds() -> list[bytes]:
    archives = [zipfile.ZipFile(io.BytesIO(data)) for data in object_seeds()]
    return [archive.read(archive.namelist()[0]) for archive in archives]


def recorded_seeds() -> list[bytes]:
    text = di.open(DATA / "formats/recorded_v1")._index.recorded
    assert text and recorded.decode(text)
    return [text.encode()]


@dataclass(frozen=True)
class Target:
    use: Callable[[bytes], bool]
    seeds: Callable[[], list[bytes]]

    def __call__(self, data: bytes) -> None:
        with suppress(di.CheckpointError):
            self.use(data)


def in_place_of(folder: str, name: str, *more_seeds: str) -> Target:
    return Target(
        lambda data: use(files_of(folder) | {name: data}),
        lambda: [files_of(source)[name] for source in (folder, *more_seeds)],
    )


def recovered_with(folder: str, name: str) -> Target:
    """One data file of a save that has no metadata."""

    def recover(data: bytes) -> bool:
        files = {other: content for other, content in files_of(folder).items() if other[0] != "."}
        store, like = MemoryStore(files | {name: data}), opened(files_of(folder))._reader
        index = index_like(store, store.list().files, like, True, Inline())
        return use_checkpoint(di.Checkpoint(store, index))

    return Target(recover, lambda: [files_of(folder)[name]])


def pickle_in(folder: str, name: str) -> Target:
    """The pickle of one `torch.save` file, with right checksums around it."""

    def records() -> dict[str, bytes]:
        with zipfile.ZipFile(io.BytesIO(files_of(folder)[name])) as archive:
            return {record: archive.read(record) for record in archive.namelist()}

    def use_in_archive(data: bytes) -> bool:
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            for record, content in records().items():
                archive.writestr(record, data if record.endswith("/data.pkl") else content)
        return use(files_of(folder) | {name: stream.getvalue()})

    return Target(use_in_archive, lambda: [next(iter(records().values()))])


_ZERO_2, _ZERO_3 = (f"dialects/deepspeed_zero{n}/ckpt/global_step3" for n in ("2_aligned", "3"))
_SMALL_CASES = ("zstd", "safetensors_format", "permuted_mesh", "uneven_and_empty", "torchrec")
_CASES_WITH_RUNS = ("fsdp2_tp_2x2", "megatron_0_16")
TARGETS = {
    "metadata": in_place_of(
        "corpus/unflattened/ckpt", ".metadata", *(f"corpus/{case}/ckpt" for case in _SMALL_CASES)
    ),
    "runs": Target(
        assert_runs_change_nothing,
        lambda: [files_of(f"corpus/{case}/ckpt")[".metadata"] for case in _CASES_WITH_RUNS],
    ),
    "rank_metadata": in_place_of("corpus/rank_local/ckpt", "__1.metadata"),
    "data_file": in_place_of("corpus/thread_count_2/ckpt", "__0_1.distcp"),
    "zstd": in_place_of("corpus/zstd/ckpt", "__0_0.distcp"),
    "safetensors": in_place_of(
        "corpus/hf_sharded/ckpt", "shard-00002-model-00001-of-00001.safetensors"
    ),
    "safetensors_index": in_place_of("corpus/hf_consolidated/ckpt", "model.safetensors.index.json"),
    "blob": in_place_of("corpus/safetensors_format/ckpt", "__0_0.distcp"),
    "side_file": in_place_of("corpus/megatron_0_16/ckpt", "common.pt"),
    "recovery": recovered_with("corpus/thread_count_2/ckpt", "__1_0.distcp"),
    "recovery_zstd": recovered_with("corpus/zstd/ckpt", "__1_0.distcp"),
    "seal": in_place_of("formats/seal_v1", seal.NAME),
    "torch_zip": in_place_of("dialects/single_file/ckpt", "checkpoint.pt"),
    "torch_file": pickle_in("dialects/single_file/ckpt", "checkpoint.pt"),
    "bin_index": in_place_of("dialects/hf_bin_sharded/ckpt", "pytorch_model.bin.index.json"),
    "dtensor": pickle_in("dialects/verl_fsdp2_tp/ckpt", "model_world_size_4_rank_0.pt"),
    "sharded_tensor": pickle_in(
        "dialects/verl_fsdp1_sharded_tensor/ckpt", "model_world_size_3_rank_0.pt"
    ),
    "rank_optimizer": pickle_in(
        "dialects/verl_fsdp1_sharded_tensor/ckpt", "optim_world_size_3_rank_0.pt"
    ),
    "zero_model": pickle_in(_ZERO_3, "zero_pp_rank_0_mp_rank_00_model_states.pt"),
    "zero_optimizer": pickle_in(_ZERO_2, "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
    "base_config": Target(use_base_config, base_config_seeds),
    "recorded": Target(use_recorded, recorded_seeds),
    "object": Target(use_object, object_seeds),
    "pickle": Target(use_pickle, pickle_seeds),
}
