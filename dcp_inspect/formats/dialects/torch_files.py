"""One `torch.save` file, and Hugging Face's `pytorch_model*.bin` shards with their index."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from dcp_inspect import limits, mention
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.dialect import Archives
from dcp_inspect.formats.dialects import rank_files
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.names import is_data, is_metadata, natural_order
from dcp_inspect.formats.torchzip.collector import Collector
from dcp_inspect.formats.torchzip.leaves import Flattener
from dcp_inspect.formats.weight_maps import numbered_files, read_weight_map
from dcp_inspect.storage.store import FileInfo, Store
from dcp_inspect.wording import some

ONE_FILE = Archives("one torch.save file", shares_folder=True)
SHARDS = Archives("torch.save shards", shares_folder=True)
RANK_FILES = replace(rank_files.RANK_FILES, shares_folder=True)
IS_FIRM = False

_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar")
_INDEX = re.compile(r".*\.bin\.index(\.\w+)?\.json")
_WEIGHTS = re.compile(r"(\w*pytorch|adapter)_model(\.\w+)?(-[0-9]+-of-[0-9]+)?(\.\w+)?\.bin")
_RANK = re.compile(
    r"(?P<before>.*rank[-_=]?)(?P<rank>[0-9]{1,6})(?P<after>[^0-9].*)", re.IGNORECASE
)


def owns(name: str) -> bool:
    # Other `.bin` files are often data.
    is_model = _INDEX.fullmatch(name) or _WEIGHTS.fullmatch(name)
    return not name.startswith(".") and (name.endswith(_SUFFIXES) or bool(is_model))


def entries(listing: Mapping[str, FileInfo]) -> list[str]:
    """A file for each checkpoint in a folder. Beside a model's weights, the rest are side files."""
    candidates = sorted(filter(owns, listing), key=natural_order)
    indexes = [name for name in candidates if _INDEX.fullmatch(name)]
    weights = [name for name in candidates if _WEIGHTS.fullmatch(name)]
    shards = [name for name in weights if "-of-" in name]
    unsharded = [name for name in weights if "-of-" not in name]
    models = [*indexes, *unsharded] or shards[:1]
    # Variants such as `pytorch_model.fp16.bin` count only where the plain one is absent.
    plain = [name for name in models if re.fullmatch(r"\w+\.bin(\.index\.json)?", name)]
    return plain or models or candidates


def read(store: Store, listing: Mapping[str, FileInfo], chosen: str | None) -> Index:
    if chosen is None:
        return _read_the_only_one(store, listing)
    if _INDEX.fullmatch(chosen):
        weight_map = read_weight_map(store, chosen, listing[chosen].size)
        return _read_shards(store, listing, {*weight_map.values()}, chosen, weight_map)
    if "-of-" in chosen:
        for name in filter(_INDEX.fullmatch, listing):
            weight_map = read_weight_map(store, name, listing[name].size)
            if chosen in weight_map.values():
                return _read_shards(store, listing, {*weight_map.values()}, name, weight_map)
        files = numbered_files(listing, chosen)
        if len(files) > 1:
            return _read_shards(store, listing, files, None, {})
    return read_one(store, listing, chosen)


def _read_the_only_one(store: Store, listing: Mapping[str, FileInfo]) -> Index:
    """Several files are one checkpoint only if they turn out to be the parts of its ranks."""
    names = entries(listing)
    if len({_RANK.sub(r"\g<before>\g<after>", name) for name in names}) == 1:
        index = read(store, listing, names[0])
        if index.listing.keys() >= {*names[1:]}:
            return index
    raise UsageError(
        f"{store.quoted()} holds several torch.save files: {some(names, 20)}. Open one of them, "
        f"or compare their health with {mention.call('scan')}."
    )


def read_one(store: Store, listing: Mapping[str, FileInfo], name: str) -> Index:
    """Read one file. If it holds one rank's shards, read the other ranks' files with it."""
    found = _RANK.fullmatch(name)
    collector = Collector(store, listing)
    rank = int(found["rank"]) if found else None
    leaves = collector.read({name: rank}, Flattener.of_root).get(name, {})
    holders = [leaf.sharding.ranks for leaf in leaves.values() if leaf.sharding]
    if found and holders:
        return _read_ranks(store, listing, found, max(max(ranks, default=0) for ranks in holders))
    collector.ranks[name] = None
    for path, leaf in leaves.items():
        collector.add(path, leaf)
    siblings = _rank_numbers(listing, found).keys() - {name} if found else set()
    if holders:
        collector.remarks.append(
            "It holds one rank's part of sharded tensors. Files whose names differ only in "
            "`rank_N` would be read together."
        )
    elif siblings:
        collector.remarks.append(
            f"It may be one rank's part: {some(sorted(siblings, key=natural_order), 3)} lie beside "
            "it, but nothing in it records a sharding."
        )
    side = _side_files(listing) if _WEIGHTS.fullmatch(name) else []
    return collector.index(ONE_FILE, (), side, entry=name)


def _side_files(listing: Mapping[str, FileInfo]) -> list[str]:
    """The side files of a Hugging Face model: all but weights and their indexes."""
    side_files = []
    for name in listing:
        is_weights = is_data(name) or _WEIGHTS.fullmatch(name)
        is_index = is_metadata(name) or _INDEX.fullmatch(name)
        if not is_weights and not is_index:
            side_files.append(name)
    return side_files


def _rank_numbers(listing: Mapping[str, FileInfo], like: re.Match[str]) -> dict[str, int]:
    """The rank of each file whose name differs from the matched one only in that."""
    ranks = {}
    for name in listing:
        match = _RANK.fullmatch(name)
        if match and match["before"] == like["before"] and match["after"] == like["after"]:
            ranks[name] = int(match["rank"])
    return ranks


def _read_ranks(
    store: Store, listing: Mapping[str, FileInfo], like: re.Match[str], last: int
) -> Index:
    present = {rank: name for name, rank in _rank_numbers(listing, like).items()}
    before, after = like["before"], like["after"]
    digits = min(len(name) - len(before + after) for name in present.values())
    collector = Collector(store, {name: listing[name] for name in present.values()})
    count = min(max(last, *present) + 1, limits.RANKS)
    ranks = {}
    for rank in range(count):
        expected_name = f"{before}{rank:0{digits}}{after}"
        ranks[present.get(rank, expected_name)] = rank
    files = collector.read(ranks, Flattener.of_root)
    rank_files.merge(collector, files, [name for name in ranks if name not in files], True)
    return collector.index(RANK_FILES, entry=like[0])


def _read_shards(
    store: Store,
    listing: Mapping[str, FileInfo],
    names: set[str],
    index_name: str | None,
    weight_map: Mapping[str, str],
) -> Index:
    if not names:
        raise UsageError(f"{store.quoted(index_name)} names no tensors.")
    collector = Collector(store, listing)
    ordered = sorted(names, key=natural_order)
    files = collector.read(dict.fromkeys(ordered), Flattener.of_root)
    held = set()
    for leaves in files.values():
        for path, leaf in leaves.items():
            collector.add(path, leaf)
            held.add(path[0])
    return collector.index(
        SHARDS,
        list(collector.failed),
        _side_files(listing),
        entry=index_name or next(iter(files), None),
        metadata_files=(index_name,) if index_name else (),
        lost_keys={key: name for key, name in weight_map.items() if key not in held},
    )
