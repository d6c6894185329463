"""Recognise what stands where a checkpoint's file should be."""

from dcp_inspect.errors import DamageError
from dcp_inspect.formats.torchzip.zip_records import LOCAL_HEADER_MARK

ZSTD, ZSTD_START = "stream.zstd/1", b"\x28\xb5\x2f\xfd"
POINTER_BYTES = 1024
"""No Git LFS pointer is larger."""


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")


def refuse_pointer(head: bytes, where: str) -> None:
    if is_lfs_pointer(head):
        raise DamageError(
            f"{where} is a Git LFS pointer, not the file itself. Run `git lfs pull` in the clone.",
            "lfs-pointer",
        )


def is_legacy_torch_save(head: bytes) -> bool:
    return head.startswith(b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19")


def is_torch_save(head: bytes) -> bool:
    return (head.startswith(LOCAL_HEADER_MARK) and b"data.pkl" in head) or is_legacy_torch_save(
        head
    )


def is_packed(head: bytes) -> bool:
    """A zip, gzip, zstd, xz or tar archive."""
    magics = (LOCAL_HEADER_MARK, b"\x1f\x8b", ZSTD_START, b"\xfd7zXZ")
    return head.startswith(magics) or head[257:262] == b"ustar"
