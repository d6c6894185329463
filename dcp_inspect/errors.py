"""The exceptions that the package raises."""


class CheckpointError(Exception):
    """Anything about a checkpoint. The message names the path or key, the cause and a next step."""

    reason: str | None = None
    """Just the cause, where the message is about one item."""

    def __str__(self) -> str:
        # KeyError would show the repr of the message.
        return str(self.args[0]) if self.args else ""


class NotFoundError(CheckpointError, FileNotFoundError):
    """There is no checkpoint at the path."""


class MissingKeyError(CheckpointError, KeyError):
    """The checkpoint has no such key, or a selection matches nothing."""


class SliceError(CheckpointError, IndexError):
    """An index does not fit the tensor."""


class UsageError(CheckpointError, ValueError):
    """An argument does not make sense, or does not fit this checkpoint."""


class NoOneValueError(UsageError):
    """Ranks or files stored different values, shapes or dtypes under one key."""


class ChangedError(CheckpointError):
    """Files were saved over, replaced or removed after the checkpoint was opened."""


class StorageError(CheckpointError, OSError):
    """The storage did not answer or refused. This says nothing about the checkpoint's health."""


class MissingExtraError(CheckpointError, ImportError):
    """An optional package is needed."""


class WorkerError(CheckpointError, RuntimeError):
    """An executor lost a task. This says nothing about the checkpoint's health."""


class UnsupportedError(CheckpointError):
    """The bytes may be sound, but are past a stated limit or in a form that cannot be read."""


class DamageError(CheckpointError):
    """The bytes are not what they should be. `code` is the finding code for this damage."""

    file: str | None = None

    def __init__(self, message: str, code: str = "corrupt-item") -> None:
        super().__init__(message, code)
        self.code = code


class MissingFileError(DamageError, FileNotFoundError):
    """A file that the checkpoint needs is absent."""


UNREADABLE = (DamageError, UnsupportedError, NoOneValueError)
"""What can be wrong with one key, as opposed to the storage, the executor or the whole folder."""


class LaunchError(Exception):
    """A launch failed. `rank` is the rank that failed first, or None if no single rank did."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
