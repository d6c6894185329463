"""Carry out an export: refuse what cannot work, write into a hidden folder, then publish it."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dcp_inspect.errors import DamageError, UsageError
from dcp_inspect.export import dcp_writer, destination, safetensors_writer, torch_writer
from dcp_inspect.export.contents import Contents, Surveyor, choose
from dcp_inspect.export.job import Job, LayoutOutdated, damage_code
from dcp_inspect.export.options import Options
from dcp_inspect.export.sharding import sharding
from dcp_inspect.storage.paths import PathLike
from dcp_inspect.tasks import THREADS
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.torch_values import torch_dtype

_Writer = Callable[[Job], None]


@dataclass(frozen=True)
class Exported:
    """`job` is the attempt that succeeded. `files` has the size of each file."""

    path: Path
    label: str
    contents: Contents
    job: Job
    files: dict[str, int]
    leftovers: list[Path]


def run_export(
    reader: Reader, dest: PathLike, options: Options, surveyor: Surveyor, executor: Executor | None
) -> Exported:
    path, label = destination.resolve_destination(dest, reader.store)
    contents = choose(reader, options, surveyor)
    write, single_file = _writer(reader, contents, options, path)
    if options.dtype:
        torch_dtype(options.dtype)  # threads must not be the first to import torch
    leftovers = destination.leftovers(path)
    # The work folder goes before the threads are waited for, which is what stops them.
    with ThreadPoolExecutor(THREADS) as threads, destination.work_folder(path, label) as work:
        destination.require_space(work, sum(tensor.nbytes for tensor in contents.tensors))
        attempt = partial(
            _job, reader, contents, options, work / "export", executor or threads, executor is None
        )
        job = _write_what_reads(write, attempt)
        _require_survivors(contents)
        files = {file.name: file.stat().st_size for file in sorted(job.folder.iterdir())}
        finished = job.folder / single_file if single_file else job.folder
        destination.publish(finished, path, label, options.sync)
    files = {path.name: files[single_file]} if single_file else files
    return Exported(path, label, contents, job, files, leftovers)


def _writer(
    reader: Reader, contents: Contents, options: Options, path: Path
) -> tuple[_Writer, str | None]:
    """What fills the folder and, if the result is one file, that file's name."""
    _require_survivors(contents)
    if options.format == "torch":
        return torch_writer.write, torch_writer.FILE
    if options.format == "dcp":
        chunks = sharding(reader.index, contents.tensors, options)
        return partial(dcp_writer.write, sharding=chunks), None
    safetensors_writer.require_storable(contents.tensors)
    if not path.name.lower().endswith(".safetensors"):
        return safetensors_writer.write_folder, None
    if options.max_shard_size is not None:
        raise UsageError(
            "`max_shard_size` is for a folder, and a name that ends in .safetensors is one file."
        )
    return safetensors_writer.write_file, safetensors_writer.SINGLE_FILE


def _job(
    reader: Reader,
    contents: Contents,
    options: Options,
    folder: Path,
    executor: Executor,
    is_local: bool,
) -> Job:
    _require_survivors(contents)
    losses = contents.losses
    tensors = [tensor for tensor in contents.tensors if tensor.key not in losses.errors]
    objects = [entry for entry in contents.objects if entry.key not in losses.errors]
    source = (reader.store, reader.index, options)
    return Job(*source, tensors, objects, contents.paths, losses, folder, executor, is_local)


def _write_what_reads(write: _Writer, attempt: Callable[[], Job]) -> Job:
    """A salvage writes twice only if it meets damage that the metadata did not show."""
    while True:
        job = attempt()
        job.folder.mkdir()
        try:
            write(job)
        except LayoutOutdated:
            shutil.rmtree(job.folder)
        else:
            return job


def _require_survivors(contents: Contents) -> None:
    errors = contents.losses.errors
    if len(errors) == len(contents.names):
        first = next(iter(errors.values()))
        message = f"There is nothing to salvage: no selected key can be read. {first}"
        raise DamageError(message, damage_code(first))
