import sys
from collections.abc import Callable, Generator, Iterable
from typing import (
    Any,
    Final,
    Literal,
    Protocol,
    Self,
    SupportsIndex,
    TypeAlias,
    TypedDict,
    Unpack,
    final,
    type_check_only,
)

from typing_extensions import Buffer

__all__ = [
    "HAS_VERBS",
    "VERSION",
    "Endpoint",
    "Event",
    "Job",
    "Listener",
    "Region",
    "RemoteRegion",
    "SharedBuffer",
    "Transfer",
    "Window",
    "aconnect",
    "connect",
    "init",
    "listen",
]

HAS_VERBS: Final[bool]
VERSION: Final[str]

# Before Python 3.12, NumPy's stubs do not say that its arrays are buffers.
@type_check_only
class _Array(Protocol):
    @property
    def __array_interface__(self) -> dict[str, Any]: ...

_Buffer: TypeAlias = Buffer | _Array
_Rows: TypeAlias = Iterable[Iterable[SupportsIndex]]
_Pieces: TypeAlias = _Rows | _Buffer
_Update: TypeAlias = Literal["add", "min", "max", "and", "or", "xor", "swap"]
_Comparison: TypeAlias = Literal["==", "!=", "<", "<=", ">", ">="]
_WordType: TypeAlias = Literal["int32", "uint32", "int64", "uint64"]

@type_check_only
class _Options(TypedDict, total=False):
    secret: _Buffer | None
    peer_timeout: float | None
    send_depth: int
    receive_depth: int
    max_message_size: int
    max_reads: int

def listen(host: str, port: int, **options: Unpack[_Options]) -> Listener: ...
def connect(
    host: str, port: int, timeout: float | None = None, **options: Unpack[_Options]
) -> Endpoint: ...
async def aconnect(
    host: str, port: int, timeout: float | None = None, **options: Unpack[_Options]
) -> Endpoint: ...
def init() -> Job: ...

@final
class Listener:
    @property
    def port(self) -> int: ...
    def accept(self, timeout: float | None = None) -> Endpoint: ...
    async def aaccept(self) -> Endpoint: ...
    def fileno(self) -> int: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
    def _duplicate_fd(self) -> int: ...

@final
class Endpoint:
    @property
    def transport(self) -> Literal["shm", "verbs", "fabric", "tcp"]: ...
    @property
    def max_message_size(self) -> int: ...
    def send(self, message: _Buffer, timeout: float | None = None) -> None: ...
    async def asend(self, message: _Buffer) -> None: ...
    def recv(self, timeout: float | None = None) -> bytes: ...
    async def arecv(self) -> bytes: ...
    def lend(
        self,
        buffer: SharedBuffer | _Buffer,
        *,
        read: bool = True,
        write: bool = False,
        offset: SupportsIndex = 0,
        size: SupportsIndex | None = None,
    ) -> Window: ...
    def read(
        self,
        window: Window,
        into: _Buffer,
        pieces: _Pieces | None = None,
        *,
        offset: SupportsIndex = 0,
        timeout: float | None = None,
    ) -> None: ...
    def write(
        self,
        window: Window,
        source: _Buffer,
        pieces: _Pieces | None = None,
        *,
        offset: SupportsIndex = 0,
        timeout: float | None = None,
    ) -> None: ...
    async def aread(
        self,
        window: Window,
        into: _Buffer,
        pieces: _Pieces | None = None,
        *,
        offset: SupportsIndex = 0,
    ) -> None: ...
    async def awrite(
        self,
        window: Window,
        source: _Buffer,
        pieces: _Pieces | None = None,
        *,
        offset: SupportsIndex = 0,
    ) -> None: ...
    def post_read(
        self,
        window: Window,
        into: _Buffer,
        pieces: _Pieces | None = None,
        *,
        offset: SupportsIndex = 0,
    ) -> Transfer: ...
    def post_write(
        self,
        window: Window,
        source: _Buffer,
        pieces: _Pieces | None = None,
        *,
        offset: SupportsIndex = 0,
    ) -> Transfer: ...
    def wait_disconnect(self, timeout: float | None = None) -> None: ...
    def counters(self) -> dict[str, int]: ...
    def fileno(self) -> int: ...
    def close(self) -> None: ...
    async def aclose(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
    async def __aenter__(self) -> Self: ...
    async def __aexit__(self, *_exception: object) -> None: ...
    def _duplicate_fd(self, interest: str) -> int: ...
    def _poll_transfers(self) -> None: ...

@final
class Window:
    @staticmethod
    def from_bytes(data: _Buffer) -> Window: ...
    @property
    def size(self) -> int | None: ...
    def revoke(self) -> None: ...
    def __bytes__(self) -> bytes: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class SharedBuffer:
    def __new__(cls, buffer: _Buffer) -> Self: ...
    def release(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Transfer:
    def test(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> None: ...
    def cancel(self) -> None: ...
    def __await__(self) -> Generator[Any]: ...
    @property
    def _endpoint(self) -> Endpoint: ...
    def _call_at_end(self, callback: Callable[[], object]) -> None: ...

@final
class Job:
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def transport(self, peer: int) -> Literal["self", "shm", "verbs", "fabric", "tcp"]: ...
    def counters(self, peer: int) -> dict[str, int]: ...
    def allocate(self, size: SupportsIndex) -> Region: ...
    def allocate_all(self, size: SupportsIndex) -> tuple[Region, list[RemoteRegion]]: ...
    def register(self, buffer: _Buffer) -> Region: ...
    def exchange(self, region: Region) -> list[RemoteRegion]: ...
    def allgather(self, data: _Buffer) -> list[bytes]: ...
    def barrier(self) -> None: ...
    def put(
        self,
        target: RemoteRegion,
        source: Region | _Buffer,
        pieces: _Pieces | None = None,
        *,
        offset: SupportsIndex = 0,
        local_offset: SupportsIndex = 0,
        size: SupportsIndex | None = None,
        local_id: int | None = None,
        remote_id: int | None = None,
    ) -> None: ...
    def get(
        self,
        source: RemoteRegion,
        into: Region | _Buffer,
        pieces: _Pieces | None = None,
        *,
        offset: SupportsIndex = 0,
        local_offset: SupportsIndex = 0,
        size: SupportsIndex | None = None,
        local_id: int | None = None,
        remote_id: int | None = None,
    ) -> None: ...
    def put_strided(
        self,
        target: RemoteRegion,
        source: Region | _Buffer,
        block: SupportsIndex,
        strides: _Rows,
        *,
        offset: SupportsIndex = 0,
        local_offset: SupportsIndex = 0,
        local_id: int | None = None,
        remote_id: int | None = None,
    ) -> None: ...
    def get_strided(
        self,
        source: RemoteRegion,
        into: Region | _Buffer,
        block: SupportsIndex,
        strides: _Rows,
        *,
        offset: SupportsIndex = 0,
        local_offset: SupportsIndex = 0,
        local_id: int | None = None,
        remote_id: int | None = None,
    ) -> None: ...
    def notify(self, peer: int, id: int) -> None: ...
    def flush(self, peer: int | None = None) -> None: ...
    def atomic_update(
        self,
        target: RemoteRegion,
        offset: SupportsIndex,
        update: _Update,
        operand: SupportsIndex,
        *,
        dtype: _WordType = "int64",
    ) -> None: ...
    def atomic_fetch(
        self,
        target: RemoteRegion,
        offset: SupportsIndex,
        update: _Update,
        operand: SupportsIndex,
        *,
        dtype: _WordType = "int64",
    ) -> int: ...
    def atomic_compare_swap(
        self,
        target: RemoteRegion,
        offset: SupportsIndex,
        expected: SupportsIndex,
        desired: SupportsIndex,
        *,
        dtype: _WordType = "int64",
    ) -> int: ...
    def atomic_compare_update(
        self,
        target: RemoteRegion,
        offset: SupportsIndex,
        expected: SupportsIndex,
        desired: SupportsIndex,
        *,
        dtype: _WordType = "int64",
    ) -> None: ...
    def wait_until(
        self,
        region: Region,
        offset: SupportsIndex,
        comparison: _Comparison,
        value: SupportsIndex,
        *,
        dtype: _WordType = "int64",
        timeout: float | None = None,
    ) -> int: ...
    def probe(self) -> Event | None: ...
    def wait_event(self, timeout: float | None = None) -> Event: ...
    async def await_event(self) -> Event: ...
    def fileno(self) -> int: ...
    def finalize(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
    def _duplicate_fd(self) -> int: ...
    def _probe_or_fail_if_alone(self) -> Event | None: ...

@final
class Region:
    @property
    def descriptor(self) -> RemoteRegion: ...
    def release(self) -> None: ...
    def __len__(self) -> int: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
    if sys.version_info >= (3, 12):
        def __buffer__(self, flags: int, /) -> memoryview: ...
        def __release_buffer__(self, buffer: memoryview, /) -> None: ...
    else:
        @type_check_only
        def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class RemoteRegion:
    @staticmethod
    def from_bytes(data: _Buffer) -> RemoteRegion: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def __bytes__(self) -> bytes: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Event:
    __match_args__: Final = ("peer", "id", "is_local")
    @property
    def peer(self) -> int: ...
    @property
    def id(self) -> int: ...
    @property
    def is_local(self) -> bool: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...
