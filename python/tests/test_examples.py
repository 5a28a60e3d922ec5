"""The example, the benchmark and the programs in the guide."""

import asyncio
import re
import runpy
import signal
import sys
from pathlib import Path
from unittest.mock import AsyncMock

import pytest

import photon_rdma as photon
from support import DEADLINE, HOST, PHOTON_RUN, ROOT, Process, next_line, output_of, started

KV_CACHE = (sys.executable, ROOT / "examples/kv_cache.py", "--blocks=300")
PROGRAMS = re.findall(r"```python\n(import .*?)```", (ROOT / "docs/python.md").read_text(), re.S)


def read_until(process: Process, words: str) -> None:
    while words not in next_line(process):
        pass


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=["killed", "closed"])
def test_the_kv_cache_carries_on_after_its_server_restarts(transport: str, ending: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with started(*KV_CACHE, "serve", HOST, "0") as server:
        port = next_line(server).split()[-1]
        with started(*KV_CACHE, "use", HOST, port) as client:
            assert next_line(client) == f"connected over {transport}"
            assert next_line(client) == "0 hits, 300 misses, all right"
            assert next_line(client) == "300 hits, 0 misses, all right"
            server.send_signal(ending)
            assert server.wait(DEADLINE) == (0 if ending == signal.SIGINT else -ending)
            read_until(client, "refused")
            with started(*KV_CACHE, "serve", HOST, port):
                read_until(client, f"connected over {transport}")
                assert next_line(client) == "0 hits, 300 misses, all right"
                assert next_line(client) == "300 hits, 0 misses, all right"


def test_the_kv_client_tries_again_after_a_time_out(monkeypatch: pytest.MonkeyPatch) -> None:
    connect = AsyncMock(side_effect=[photon.TimedOutError("out of reach"), EOFError])
    monkeypatch.setattr(photon, "aconnect", connect)
    client = runpy.run_path(str(KV_CACHE[1]))["Client"](HOST, 0, bytearray())
    with pytest.raises(EOFError):
        asyncio.run(client.fetch({}))


def test_the_kv_server_outlives_a_client_that_sends_nonsense() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with started(*KV_CACHE, "serve", HOST, "0") as server:
        port = next_line(server).split()[-1]
        for nonsense in b"?", b"S" + bytes(16) + b"\xff" * 16:
            with photon.connect(HOST, int(port)) as stranger:
                stranger.send(nonsense)
                stranger.wait_disconnect(DEADLINE)
        with started(*KV_CACHE, "use", HOST, port) as client:
            read_until(client, "300 hits")
        server.send_signal(signal.SIGINT)
        assert server.wait(DEADLINE) == 0


def test_every_way_of_the_benchmark_fetches_the_right_blocks() -> None:
    output = output_of(sys.executable, ROOT / "benches/kv_fetch.py", "--blocks=1100", "--rounds=1")
    assert output.count("GB/s") == 6


@pytest.mark.parametrize("number", range(3))
def test_the_programs_in_the_guide(number: int, tmp_path: Path) -> None:
    assert len(PROGRAMS) == 3
    (program := tmp_path / "program.py").write_text(PROGRAMS[number])
    launcher = (PHOTON_RUN, "-n", "2") if "photon.init" in PROGRAMS[number] else ()
    output_of(*launcher, sys.executable, program)
