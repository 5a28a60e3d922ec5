"""One-sided communication between processes, over shared memory, RDMA, libfabric or TCP.

``init`` joins a job: ranks that start together, and put to and get from each other's regions.
``listen`` and ``connect`` make endpoints: two processes that start separately, send messages, and
lend each other windows.
"""

from ._native import (
    HAS_VERBS,
    Endpoint,
    Event,
    Job,
    Listener,
    Region,
    RemoteRegion,
    SharedBuffer,
    Transfer,
    Window,
    aconnect,
    connect,
    init,
    listen,
)
from ._native import VERSION as _VERSION
from .errors import (
    BusyError,
    DisconnectedError,
    Error,
    InvalidInputError,
    OutOfMemoryError,
    RefusedError,
    SetupError,
    TimedOutError,
    TransferCancelledError,
    UnavailableError,
    UndeliveredError,
)

__version__: str = _VERSION

__all__ = [
    "HAS_VERBS",
    "BusyError",
    "DisconnectedError",
    "Endpoint",
    "Error",
    "Event",
    "InvalidInputError",
    "Job",
    "Listener",
    "OutOfMemoryError",
    "RefusedError",
    "Region",
    "RemoteRegion",
    "SetupError",
    "SharedBuffer",
    "TimedOutError",
    "Transfer",
    "TransferCancelledError",
    "UnavailableError",
    "UndeliveredError",
    "Window",
    "aconnect",
    "connect",
    "init",
    "listen",
]
