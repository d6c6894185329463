"""Checkpoints edited through torch's own classes, and raw items."""

import io
import pickle
import zipfile
from contextlib import contextmanager

from tests import corpus


@contextmanager
def edited_metadata(folder):
    path = folder / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    yield metadata
    path.write_bytes(pickle.dumps(metadata))


def with_item(folder, data, transforms=None, value=0):
    """A checkpoint whose one key, "item", is stored as these bytes."""
    corpus.save({"item": value}, folder)
    (folder / "__0_0.distcp").write_bytes(data)
    with edited_metadata(folder) as metadata:
        (info,) = metadata.storage_data.values()
        info.length, info.transform_descriptors = len(data), transforms
    return folder


def archive(pickled, **records):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as zipped:
        for name, content in {"data.pkl": pickled, **records}.items():
            zipped.writestr(f"archive/{name}", content)
    return stream.getvalue()
