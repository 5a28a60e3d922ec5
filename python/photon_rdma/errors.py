"""The exceptions. Each carries the library's own message, and is also the nearest built-in one."""


class Error(Exception):
    """A call or an operation failed."""

    peer: int | None = None
    """If ``Job.probe`` or ``Job.wait_event`` raised this in place of an event: the other rank."""

    id: int | None = None
    """The same for the operation's local id, which is 0 if it had none."""


class InvalidInputError(Error, ValueError):
    """An argument is wrong. Nothing was done."""


class SetupError(Error, ConnectionError):
    """A job, a listener or a connection could not be set up."""


class TimedOutError(Error, TimeoutError):
    """The time ran out."""


class DisconnectedError(Error, ConnectionError):
    """The object has been closed, or the peer has left, died or is out of reach."""


class RefusedError(Error, PermissionError):
    """The peer would not allow the access: its memory is no longer lent, or not with that right."""


class BusyError(Error):
    """Too many operations are live. Take some events, and try again."""


class OutOfMemoryError(Error, MemoryError):
    """There is no memory, or it cannot be pinned."""


class UndeliveredError(Error, ConnectionError):
    """Something that had been accepted for a peer may not have reached it."""


class TransferCancelledError(Error):
    """The transfer was cancelled, and may have been done in part."""


class UnavailableError(Error, RuntimeError):
    """The process is exiting, or is a fork of the one that made the object."""
