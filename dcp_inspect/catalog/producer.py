"""Which library wrote a checkpoint, as far as its traces tell."""

from __future__ import annotations

import re

from dcp_inspect.formats.index import Index
from dcp_inspect.wording import printable

_STANDARD_MODULES = ("torch", "pathlib", "collections", "builtins", "copyreg", "uuid", "numpy")


def describe_producer(index: Index, folder: str) -> str:
    """One phrase that carries its evidence. No checkpoint names its writer."""
    framework = _framework(index, folder)
    writer = _torch_release(index)
    return f"{framework}; {writer}" if framework else writer


def _framework(index: Index, folder: str) -> str | None:
    packages = {name.partition(".")[0] for name in index.classes}
    fields = _fields(index)
    if "megatron" in packages or "mcore_data" in fields:
        return "Megatron Core (its records are in the metadata)"
    if {"common.pt", "metadata.json"} <= index.listing.keys():
        return "probably Megatron Core (common.pt and metadata.json)"
    if "metadata.json" in index.listing and any("/shard_" in key for key in index.objects):
        return "probably Megatron Core (metadata.json and sharded objects)"
    if "meta.pt" in index.listing:
        return "probably Lightning (meta.pt)"
    if re.fullmatch(r"(pytorch_model_fsdp|optimizer)_[0-9]+", folder):
        return f"probably Accelerate (the folder name {folder})"
    flat_groups = any(re.match(r"optimizer\.param_groups\.\D", key) for key in index.objects)
    if flat_groups and any(key.startswith("train_state.") for key in index.keys):
        return "probably torchtitan (train_state and per-parameter param_groups)"
    if "torchrec" in packages or any(".embedding_bags." in key for key in index.tensors):
        return "probably TorchRec (embedding_bags)"
    if foreign := sorted(packages.difference(_STANDARD_MODULES)):
        return f"a writer with classes from {printable(', '.join(foreign), 100)}"
    return None


def _torch_release(index: Index) -> str:
    if index.dialect.self_describing_files:
        by_dcp = index.attributes.get("sharding_info")
        return "torch's Hugging Face writer" if by_dcp else "unknown (plain safetensors files)"
    if any("._shard.checkpoint." in name for name in index.classes):
        return "torch 1.13 or older (from its class paths)"
    if not any(name.startswith("torch.distributed.checkpoint.") for name in index.classes):
        return "torch release unknown"
    newest_first = (("version", "2.9 or newer"), ("modules", "2.8"), ("storage_meta", "2.4 to 2.7"))
    release = next((name for field, name in newest_first if field in _fields(index)), "2.0 to 2.3")
    return f"torch {release} (from the metadata's fields)"


def _fields(index: Index) -> frozenset[str]:
    fields = index.attributes.get("fields")
    return fields if isinstance(fields, frozenset) else frozenset()
