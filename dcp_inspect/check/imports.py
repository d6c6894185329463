"""Say which foreign classes and functions a load with stock torch would import or call.

`run` calls `report_imports` last. By then a deep check has put what it met in items and side files
into `Examination.imports`. Nothing is imported here.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import suppress

from dcp_inspect import mention
from dcp_inspect.check.examination import Examination, Fault, Holder, only
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats import signatures
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.item_bytes import ItemBytes, untransformed
from dcp_inspect.formats.pickle.imports import NOTHING, Imports, imports_by_names, imports_of
from dcp_inspect.formats.torchzip.saved_file import whole_file
from dcp_inspect.storage.store import FileInfo, Store
from dcp_inspect.tasks import run_tasks
from dcp_inspect.values.imports import (
    NOT_FOLLOWED_BECAUSE,
    calls_text,
    foreign_text,
    has_its_own_pickle,
    holds_text,
    imports_in,
)
from dcp_inspect.wording import quoted

_PICKLE_SUFFIXES = (".pt", ".pth", ".pth.tar", ".bin", ".ckpt", ".pkl", ".pickle")
_METADATA = Holder("the metadata")


def note_file_imports(
    exam: Examination, store: Store, files: Mapping[str, FileInfo], executor: Executor | None
) -> None:
    """Of whole files, in the checkpoint's folder or the one above."""
    tasks = [(store, name, info.size) for name, info in files.items()]
    answers = run_tasks(_of_file, tasks, lambda _: 0, executor)
    for name, found in zip(files, answers, strict=True):
        path = name if store is exam.store else f"../{name}"
        exam.note_imports(Holder(quoted(path), file=path), found)


def _of_file(task: tuple[Store, str, int]) -> Imports:
    store, name, _ = task
    is_named_so = name.lower().endswith(_PICKLE_SUFFIXES)
    if is_named_so or signatures.is_torch_save(store.read(name, 0, signatures.POINTER_BYTES)):
        return imports_in(whole_file(*task))
    return NOTHING


def note_flawed_imports(exam: Examination, rows: Iterable[int], executor: Executor | None) -> None:
    """An item that does not read here may still run in torch, or may have been made to."""
    tasks = [(exam.store, item) for item in map(exam.item, rows) if has_its_own_pickle(item)]
    answers = run_tasks(_of_item, tasks, lambda _: 0, executor)
    for (_, item), found in zip(tasks, answers, strict=True):
        exam.note_imports(Holder.of_key(item.key), found)


def _of_item(task: tuple[Store, Item]) -> Imports:
    with suppress(DamageError, UnsupportedError):  # which is reported already
        found = imports_in(untransformed(ItemBytes(*task)))
        # Damage can make any name look foreign.
        return Imports(hazards_called=found.hazards_called) if found.is_partial else found
    return NOTHING


def report_imports(exam: Examination, deep: bool) -> None:
    """A quick check knows only the metadata's names, and tells only of hazards among them."""
    exam.note_imports(_METADATA, _of_metadata(exam))
    for (text, key, file), found in exam.imports.items():
        if found.hazards_called:
            what = calls_text(text, found)
            exam.add(Fault("load-runs-code", what, _advice_not_to_load(), key=key, file=file))
        elif found.hazards_held:
            what = holds_text(text, found)
            fix = "Make sure that you know why it is there."
            exam.add(Fault("load-runs-code", what, fix, instead="warning", key=key, file=file))
    if not deep:
        return
    _report_foreign(exam)
    partial = [holder.text for holder, found in exam.imports.items() if found.is_partial]
    if partial:
        others = f" and {len(partial) - 1:,} more" if len(partial) > 1 else ""
        exam.not_checked["imports"] = (
            f"all that a load of {partial[0]}{others} would call ({NOT_FOLLOWED_BECAUSE})"
        )


def _report_foreign(exam: Examination) -> None:
    foreign = {holder: found for holder, found in exam.imports.items() if found.foreign}
    if foreign:
        what, fix = foreign_text({holder.text: found for holder, found in foreign.items()})
        exam.add(Fault("load-imports", what, fix, key=only({holder.key for holder in foreign})))


def _of_metadata(exam: Examination) -> Imports:
    index = exam.index
    # The index does not keep where a module's name ends, so the most suspicious split is taken.
    splits = set()
    for name in index.classes:
        parts = name.split(".")
        splits.add((parts[0], ".".join(parts[1:])))
    evident = imports_by_names(splits)
    if evident is not None:
        return evident
    found = NOTHING
    for name in index.metadata_files:
        if name in exam.listing:
            found = found.joined(imports_of(exam.store.read(name, 0, exam.listing[name].size)))
    return found


def _advice_not_to_load() -> str:
    return (
        "Do not load it with torch unless you know who wrote it, and why it does that. Reading it "
        f"here runs nothing. {mention.call('export', 'dest', format='dcp')} writes new metadata "
        "and tensors, and can leave objects out."
    )
