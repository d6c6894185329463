"""What the exceptions of fsspec's filesystems mean, and their text without credentials.

Every client library has its own exception classes, so these functions look at what they share.
`RemoteStore` and `Throttle` call them.
"""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator, Sequence

from dcp_inspect.errors import StorageError
from dcp_inspect.wording import printable

NOT_DAMAGE = "This says nothing about the checkpoint itself."

_ABSENT = (404, 410)
_PAST_THE_END = 416
_BUSY = (429, 503)
_REFUSED = (401, 403)
_STATUS_FIELDS = ("status", "status_code", "code")
_CREDENTIALS_IN_URL = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*=[^\s'\"]*")


def is_busy(error: BaseException) -> bool:
    """Whether the storage asks us to slow down. s3fs turns S3's `SlowDown` into EBUSY."""
    for cause in _causes(error):
        if _http_status(cause) in _BUSY or getattr(cause, "errno", None) == errno.EBUSY:
            return True
    return False


def requested_pause(error: BaseException) -> float:
    """The seconds that the answer's Retry-After header asks for, or 0."""
    for cause in _causes(error):
        for holder in (cause, getattr(cause, "response", None)):
            seconds = str((getattr(holder, "headers", None) or {}).get("Retry-After"))
            if seconds.isdecimal():
                return float(seconds)
    return 0.0


def is_failure(error: BaseException) -> bool:
    """Whether the storage failed, as opposed to answering that there is no such file."""
    if isinstance(error, FileNotFoundError):
        return False
    status = _http_status(error)
    if status is not None:
        return status not in _ABSENT
    return isinstance(error, OSError) or type(error).__module__.startswith("aiohttp")


def may_be_past_the_end(error: BaseException) -> bool:
    """Whether a read could have failed just because its file is shorter than the range, or gone."""
    return _http_status(error) in (None, *_ABSENT, _PAST_THE_END) and not is_busy(error)


def safe_text(error: BaseException, secrets: Sequence[str]) -> str:
    """An exception's text, with no credential in it."""
    text = _CREDENTIALS_IN_URL.sub("", str(error))
    for secret in secrets:
        text = text.replace(secret, "***")
    return f"{type(error).__name__}: {printable(text, 400).rstrip('.')}"


def storage_error(where: str, error: BaseException, secrets: Sequence[str]) -> StorageError:
    """Our error for a request that failed, with the cause that the client's error shows."""
    text = safe_text(error, secrets)
    if _is_refusal(error):
        return StorageError(
            f"Access to {where} was refused ({text}). Check the credentials in "
            "storage_options or the environment, and that they may list and read there."
        )
    if is_busy(error):
        return StorageError(
            f"The storage failed to deliver {where}: it stayed too busy, although the requests "
            f"were slowed down and repeated ({text}). {NOT_DAMAGE} Try again later, or from "
            "fewer machines at once."
        )
    return StorageError(
        f"The storage failed to deliver {where} ({text}). {NOT_DAMAGE} Check the connection "
        "and the endpoint, and try again."
    )


def _is_refusal(error: BaseException) -> bool:
    if _http_status(error) in _REFUSED or isinstance(error, PermissionError):
        return True
    # gcsfs gives a 403 no mark but the first word of its message.
    is_forbidden = type(error) is OSError and "Forbidden:" in str(error)
    return is_forbidden or "Credential" in type(error).__name__


def _http_status(error: BaseException) -> int | None:
    """The HTTP status, wherever this client's errors keep it."""
    for holder in (error, getattr(error, "response", None)):
        for name in _STATUS_FIELDS:
            status = getattr(holder, name, None)
            if isinstance(status, int) and status >= 400:
                return status
    return None


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and the one that fsspec wrapped in it."""
    yield error
    if error.__cause__ is not None:
        yield error.__cause__
