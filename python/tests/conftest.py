from collections.abc import Iterator

import pytest

import photon_rdma as photon
from support import DEADLINE, HOST, TRANSPORTS, Pair


def choose(transport: str, monkeypatch: pytest.MonkeyPatch) -> str:
    monkeypatch.setenv("PHOTON_TRANSPORT", transport)
    monkeypatch.setenv("PHOTON_TCP_INTERFACE", "lo")
    monkeypatch.setenv("PHOTON_FABRIC_PROVIDER", "tcp;ofi_rxm")
    monkeypatch.setenv("FI_TCP_IFACE", "lo")
    # Filling the provider's usual queues takes longer than a test.
    for queue in ("MSG_RX", "MSG_TX", "RX"):
        monkeypatch.setenv(f"FI_OFI_RXM_{queue}_SIZE", "256")
    return transport


@pytest.fixture(params=TRANSPORTS)
def transport(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """Runs a test over each transport, in this process and in those that it starts."""
    return choose(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def _first_transport(monkeypatch: pytest.MonkeyPatch) -> None:
    choose(TRANSPORTS[0], monkeypatch)


def connected() -> Iterator[Pair]:
    with (
        photon.listen(HOST, 0) as listener,
        photon.connect(HOST, listener.port) as client,
        listener.accept(DEADLINE) as server,
    ):
        yield server, client


@pytest.fixture
def pair() -> Iterator[Pair]:
    """A server's endpoint and its client's."""
    yield from connected()


@pytest.fixture
def every_pair(transport: str) -> Iterator[Pair]:
    """The same over each transport."""
    for server, client in connected():
        assert (server.transport, client.transport) == (transport, transport)
        yield server, client


@pytest.fixture
def job() -> Iterator[photon.Job]:
    """A job of one rank."""
    with photon.init() as job:
        yield job
