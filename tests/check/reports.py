"""Short ways to ask about a report."""

import pickle

import dcp_inspect as di


def check(path, deep=False):
    return di.open(path).check(deep)


def codes(report):
    return [finding["code"] for finding in report.to_dict()["findings"]]


def the(report, code):
    """The one finding with this code."""
    (finding,) = (f for f in report.to_dict()["findings"] if f["code"] == code)
    return finding


def where(finding):
    return finding["severity"], finding["key"], finding["file"], finding["rank"]


def lost(report):
    return {(c["key"], c["offsets"], c["sizes"]) for c in report.to_dict()["casualties"]}


def stored_in(path, file, after=0):
    """The regions and objects of a file that end after a byte."""
    index = di.open(path)._index
    items = (item for key in index.keys for item in index.items(key) if item.file == file)
    return {
        (item.key, item.offsets, item.sizes) if item.dtype else (item.key, None, None)
        for item in items
        if item.file_offset + item.file_length > after
    }


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def edit_storage(path, key, offset, /, **changes):
    """The pickle is our own."""
    metadata = pickle.loads((path / ".metadata").read_bytes())
    (info,) = (v for i, v in metadata.storage_data.items() if (i.fqn, i.offset) == (key, offset))
    vars(info).update(changes)
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
