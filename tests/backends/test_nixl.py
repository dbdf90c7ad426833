"""NIXL's agent takes one call at a time, and some of its calls keep the GIL while they wait."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.real


class WatchedAgent:
    def __init__(self, agent):
        self.agent, self.turn, self.overlapped = agent, threading.Lock(), set()

    def __getattr__(self, name):
        def call(*arguments):
            if not self.turn.acquire(blocking=False):
                self.overlapped.add(name)
                self.turn.acquire()
            try:
                time.sleep(0.001)
                return getattr(self.agent, name)(*arguments)
            finally:
                self.turn.release()

        return call


def test_reads_from_two_peers_never_wait_inside_the_agent(monkeypatch):
    import nixl
    import torch
    from pdsim_backends.transports.mover import MoverConfig
    from pdsim_backends.transports.nixl import NixlMover
    from pdsim_backends.transports.region import Region

    monkeypatch.setenv("UCX_TLS", "tcp,self")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    reader, *peers = (
        NixlMover(
            MoverConfig(number, True, "127.0.0.1", torch.device("cpu"), None, {"kv": 2}), nixl
        )
        for number in range(3)
    )
    for number, peer in enumerate(peers):
        peer.memory["kv"].fill_(number + 5)
        reader.link(number, peer.peer_info)
    reader._agent = agent = WatchedAgent(reader._agent)

    def read_from(number):
        region = Region.rows_of("kv", 1, ((number, 1),))
        return all(reader.fetch(number, region, region) for _ in range(20))

    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(read_from, (0, 1)))
    assert reader.memory["kv"].tolist() == [5, 6]
    assert not agent.overlapped
