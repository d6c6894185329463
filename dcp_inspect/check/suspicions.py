"""Signs of a checkpoint that loads without complaint and is still wrong.

`run` and the deep check call these. They go by file times, step counters and names, so each is
only a warning.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from dcp_inspect.check.examination import Examination, Fault, only
from dcp_inspect.formats import names
from dcp_inspect.formats.index import Index
from dcp_inspect.wording import counted, quoted, rank_list, some

_LEAST_PAUSE_SECONDS = 30
_PAUSE_RATIO = 4
_SLOW_COPY_BYTES_PER_SECOND = 10e6

_MIXED_FIX = (
    "Rather than risk a mix, resume from another checkpoint, and from now on save each step into "
    "a new folder. A deep check of a sealed checkpoint proves a mix."
)
_RANK_STATE = re.compile(
    r"(?:^|[./])(?:[^./]{0,60}_)?(?:p?rngs?|random_?states?|generator_states?|data_?loaders?|loader"
    r"|data_?iter(?:ator)?|sampler|(?:dataset|data|dl)_states?|random(?=$|[./])|generator$)"
    r"(?:_?states?(?:_dict)?)?(?:_trackers?)?"
    r"(?:_(?:cpu|cuda|gpu|torch|numpy|np|python|py|all|train|val|eval))?(?=$|[./])",
    re.IGNORECASE,
)
_RANK_STATE_WORD = re.compile("rng|random|generator|loader|iter|sampler|_state", re.IGNORECASE)
_NAMES_A_RANK = re.compile(r"(rank|shard|dp|process|proc|worker|gpu)[_.-]?[0-9]", re.IGNORECASE)
_SETTINGS = re.compile(r"(^|[./])(args|cfg|configs?|hparams|hyper_parameters|param_groups)[./]")


def suspect_killed_overwrite(exam: Examination) -> None:
    listing = exam.listing
    dialect = exam.index.dialect
    last_written = dialect.last_written(exam.index)
    if last_written is None:
        # Where each rank writes for itself, no file marks the end of a save.
        files = (*exam.file_rows, *exam.index.metadata_files)
        of_ranks = [name for name in files if names.writing_rank(name) is not None]
        _suspect_two_bursts(exam, _dated(exam, of_ranks), None)
        return
    if last_written not in listing:
        return
    unfinished = dialect.unfinished_save(exam.index, listing)
    if unfinished:
        what = (
            f"{quoted(unfinished)} lies beside `{last_written}`: a later save into this folder was "
            "killed in its last step, or is still running. The data files may be that save's."
        )
        exam.add(Fault("overwrite-suspected", what, _MIXED_FIX, file=unfinished))
    dated = _dated(exam, (*exam.file_rows, last_written))
    if last_written in dated:
        _suspect_two_bursts(exam, dated, last_written)


def _suspect_two_bursts(
    exam: Examination, dated: Mapping[str, tuple[float, int]], last_written: str | None
) -> None:
    found = written_after_a_pause(dated, last_written)
    if not found:
        return
    newer, pause = found
    noun, unless = "file", "copied them here later"
    older = f"the other {len(dated) - len(newer):,}"
    if last_written:
        noun, unless = "data file", "restored them from a copy"
        older = (
            f"`{last_written}` and the other {len(dated) - 1 - len(newer):,}, though a save writes "
            f"`{last_written}` last"
        )
    what = (
        f"{counted(len(newer), noun)} ({some(newer, 3)}{_of_ranks(newer)}) changed "
        f"{_duration(pause)} after {older}. Unless you {unless}, a save over this checkpoint was "
        "probably killed, and it is now a mix of two steps."
    )
    exam.add(Fault("overwrite-suspected", what, _MIXED_FIX, file=only(newer)))


def _dated(exam: Examination, files: Iterable[str]) -> dict[str, tuple[float, int]]:
    """The time and size of each of these files that is there, if the storage keeps times."""
    dated = {}
    for name in files:
        if name in exam.listing:
            size, modified, _ = exam.listing[name]
            if modified is not None:
                dated[name] = (modified, size)
    return dated


def written_after_a_pause(
    files: Mapping[str, tuple[float, int]], last_written: str | None
) -> tuple[list[str], float] | None:
    """From times and sizes: the data files that follow the metadata after a pause, and its length.

    `last_written` is the metadata file that ends a save, if there is one. A copy also leaves files
    newer than that, but it works without pause: each file follows the last by about the time that
    it takes to copy. A killed overwrite leaves two bursts, with the metadata at the end of the
    first and hours of training in between.
    """
    order = sorted(files, key=lambda name: files[name][0])
    if len(order) < 3:
        return None
    times, sizes = np.array([files[name] for name in order]).T
    waits = np.diff(times)
    longest = int(waits.argmax())
    pause = float(waits[longest])
    metadata = order.index(last_written) if last_written else longest
    # The metadata was written after the pause, or is all that was written before it.
    if metadata > longest or order[longest] == order[0] == last_written:
        return None
    seconds_per_byte = np.median(np.delete(waits / np.maximum(sizes[1:], 1), longest))
    size = sizes[longest + 1]  # of the first file after the pause
    earlier_wait = max(waits[:longest].max(initial=0), times[longest] - times[metadata])
    usual = max(earlier_wait, seconds_per_byte * size)
    if pause < 2 * waits[longest + 1 :].max(initial=0):  # a parallel copy comes in even waves
        return None
    if pause < max(_LEAST_PAUSE_SECONDS, _PAUSE_RATIO * usual, size / _SLOW_COPY_BYTES_PER_SECOND):
        return None
    return sorted(order[longest + 1 :], key=names.natural_order), pause


def _duration(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(round(seconds), "second")


def _of_ranks(files: list[str]) -> str:
    ranks = {rank for rank in map(names.writing_rank, files) if rank is not None}
    return f", of {rank_list(ranks)}" if ranks else ""


def suspect_mixed_steps(exam: Examination, steps: Mapping[int, float]) -> None:
    """Parameters may have taken different numbers of steps, but that would not follow the files."""
    optimizers: dict[str, dict[str, set[float]]] = {}
    for row, step in steps.items():
        item = exam.item(row)
        owner = re.split(r"(?:^|\.)state\.", item.key, maxsplit=1)[0]
        optimizers.setdefault(owner, {}).setdefault(str(item.file), set()).add(step)
    for owner, by_file in optimizers.items():
        if any(len(found) > 1 for found in by_file.values()):
            continue
        by_step: dict[float, list[str]] = {}
        for file, (step,) in by_file.items():
            by_step.setdefault(step, []).append(file)
        if len(by_step) > 1:
            exam.add(_mixed_steps(owner, by_step))


def _mixed_steps(owner: str, by_step: dict[float, list[str]]) -> Fault:
    commonest_first = sorted(by_step.items(), key=lambda pair: -len(pair[1]))
    counts = "; ".join(
        f"{step:,.10g} in {some(files, 3)}{_of_ranks(files)}" for step, files in commonest_first[:4]
    )
    what = (
        f"The `step` values of {quoted(owner) if owner else 'the optimizer'} disagree by writing "
        f"file: {counts}. Unless some parameters really took fewer steps, these files are from "
        "different saves."
    )
    odd = []
    for _, files in commonest_first[1:]:
        odd += files
    outvoted = len(commonest_first[0][1]) > 1
    return Fault("steps-disagree", what, _MIXED_FIX, file=only(odd) if outvoted else None)


def suspect_shared_state(exam: Examination) -> None:
    """DCP keeps one copy of a key that all ranks have, even if their values differ."""
    index = exam.index
    if not index.dialect.deduplicated or (index.world_size or 1) < 2:
        return
    families: dict[str, list[str]] = {}
    for key in filter(_RANK_STATE_WORD.search, index.keys):
        found = _RANK_STATE.search(key)
        if found and not _SETTINGS.search(key):
            families.setdefault(key[: found.end()], []).append(key)
    stems = Counter(re.sub("[0-9]+", "", family) for family in families)
    for family, keys in families.items():
        numbered = stems[re.sub("[0-9]+", "", family)] > 1
        if not numbered and _is_one_ranks_state(index, family, keys):
            what = (
                f"{quoted(family)} looks like RNG or data-loader state, yet it is stored once for "
                f"{index.world_size:,} ranks. If the ranks' values differed, only one was kept, "
                "and every rank will resume with it."
            )
            fix = (
                "Ignore this if all ranks share that state. Otherwise put the rank into its key, "
                "as in f'rng_rank{rank}'; check_state() before a save tells which is the case."
            )
            exam.add(Fault("rank-state-stored-once", what, fix, key=keys[0]))


def _is_one_ranks_state(index: Index, family: str, keys: list[str]) -> bool:
    members = {key[len(family) + 1 :].partition(".")[0] for key in keys}
    if any(map(_NAMES_A_RANK.search, keys)) or {"0", "1"} <= members:
        return False
    tensors = [index.tensors[key] for key in keys if key in index.tensors]
    # A sharded or gathered tensor has a part for each rank; floats alone are a layer's weights.
    if any(len(t.chunks) > 1 or t.shape[:1] == (index.world_size,) for t in tensors):
        return False
    floats = [tensor for tensor in tensors if "float" in tensor.dtype]
    return len(floats) < len(keys)
