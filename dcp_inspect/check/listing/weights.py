"""Are the weights that a checkpoint names really in it? This needs only names and shapes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

from dcp_inspect.check.examination import Casualty, Examination, Fault, only
from dcp_inspect.errors import CheckpointError
from dcp_inspect.formats import names
from dcp_inspect.formats.dialects import is_checkpoint, loose_entries, read_index
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.keys.weights import flat_parameters, ungathered_parameters
from dcp_inspect.storage.store import Listing, Store
from dcp_inspect.wording import counted, quoted, some

_CODE = "weights-without-values"
_GATHER = (
    "Save again with the parameters gathered: under ZeRO-3 with save_16bit_model() and "
    "stage3_gather_16bit_weights_on_model_save, under FSDP with get_model_state_dict()."
)
_BASE_MODEL = "A frozen weight can be taken from the model that the run started from."
_STEP_FOLDER = re.compile(r"(global_step|checkpoint-)[0-9]+")
_MOST_FOLDERS_LISTED = 4  # in each folder that is searched
_MOST_NEIGHBOURS_OPENED = 6


def check_weights(exam: Examination) -> None:
    index = exam.index
    keys_by_reason: dict[str, list[str]] = {}
    for key, reason in index.missing_weights.items():
        keys_by_reason.setdefault(reason, []).append(key)
    for reason, keys in keys_by_reason.items():
        what = f"There are no values for {counted(len(keys), 'weight')}. For {quoted(keys[0])}, "
        _report_missing(exam, keys, f"{what}{reason}.", _BASE_MODEL)

    ungathered = ungathered_parameters(index, index.missing_weights)
    if ungathered:
        what = (
            f"There are no values for {counted(len(ungathered), 'weight')} of shape [0]. The "
            "likely cause is a state dict that was taken under ZeRO-3 or FSDP without a gather."
        )
        _report_missing(exam, ungathered, what, _GATHER)
    _report_flat_parameters(exam)


def _report_missing(exam: Examination, keys: list[str], what: str, fix: str) -> None:
    is_stored = exam.reader.origins() is None
    elsewhere = _where_values_are(exam, keys) if is_stored else ""
    regions = tuple(Casualty(key, None, None, _CODE) for key in keys)
    exam.add(Fault(_CODE, what, f"{elsewhere} {fix}".lstrip(), key=only(keys), regions=regions))


def _report_flat_parameters(exam: Examination) -> None:
    keys = flat_parameters(exam.index.tensors)
    # The check of an edit has this finding from its source already.
    if not keys or any(fault.code == "flat-parameters" for fault in exam.faults):
        return
    what = (
        f"This holds FSDP1's flat parameters (LOCAL_STATE_DICT), not weights: {some(keys, 3)}. "
        "Each is all parameters of one wrapped unit in a row, with padding. The files record "
        "neither their names nor their shapes, so only the same model, wrapped in the same way, "
        "loads them."
    )
    fix = (
        "For weights by name, load it in that job on as many ranks, and save "
        "get_model_state_dict(model)."
    )
    exam.add(Fault("flat-parameters", what, fix))


def _where_values_are(exam: Examination, keys: list[str]) -> str:
    """A sentence on a checkpoint nearby that has values for all of these keys, if there is one."""
    for store, listing, entry in islice(_neighbours(exam), _MOST_NEIGHBOURS_OPENED):
        try:
            index = read_index(store, listing.files, entry)
        except CheckpointError:
            continue
        if _has_values(index, keys):
            path = store.join(entry) if entry else store.label
            return (
                f"{quoted(path)} has values under these names: if it is from the same step, open "
                "or export that."
            )
    return ""


def _has_values(index: Index, keys: list[str]) -> bool:
    """Names may differ in their first parts, as in `state_dict.fc.bias` and `model.fc.bias`."""
    endings = set()
    for key, tensor in index.tensors.items():
        if tensor.numel and key not in index.missing_weights:
            parts = _plain_parts(key)
            endings |= {parts, parts[1:], parts[2:]}
    for parts in map(_plain_parts, keys):
        if parts not in endings and not (len(parts) > 2 and parts[1:] in endings):
            return False
    return True


def _plain_parts(key: str) -> tuple[str, ...]:
    # PEFT leaves the adapter's name out of the files that it writes.
    return tuple(part for part in unwrapped(key) if part != "default")


def _neighbours(exam: Examination) -> Iterator[tuple[Store, Listing, str | None]]:
    """Other checkpoints, nearest first, each with the file that opens it if its folder does not."""
    store = exam.store
    listing = _listing(store)
    yield from _in_folders(store, listing.folders)
    used = {*exam.index.file_names, *exam.index.metadata_files}
    entries = [name for name in listing.files if name.endswith(names.SAFETENSORS_INDEX)]
    entries += loose_entries(listing.files)
    entries += filter(names.is_safetensors, listing.files)
    for entry in entries:
        if entry not in used:
            yield store, listing, entry
    parent, folder = store.parent()
    steps = [name for name in _listing(parent).folders if _STEP_FOLDER.fullmatch(name)]
    yield from _in_folders(parent, [name for name in steps if name != folder])


def _in_folders(
    store: Store, folders: list[str], depth: int = 2
) -> Iterator[tuple[Store, Listing, None]]:
    """A trainer's `checkpoint-N` has DeepSpeed's `global_stepN` inside. The latest come first."""
    latest_first = sorted(folders, key=names.natural_order, reverse=True)
    latest_first.sort(key=lambda name: not _STEP_FOLDER.fullmatch(name))
    for name in latest_first[:_MOST_FOLDERS_LISTED]:
        child = store.child(name)
        listing = _listing(child)
        if depth > 1:
            yield from _in_folders(child, listing.folders, depth - 1)
        if is_checkpoint(listing.files):
            yield child, listing, None


def _listing(store: Store) -> Listing:
    """The search is a courtesy, so a folder that cannot be listed counts as empty."""
    try:
        return store.list() or Listing({}, [])
    except CheckpointError:
        return Listing({}, [])
