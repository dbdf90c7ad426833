"""The order that the `nccl` transport keeps, with gloo carrying the bytes."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

pytestmark = pytest.mark.real


@pytest.mark.parametrize("busy", [0, 1], ids=["writer", "receiver"])
def test_a_write_waits_while_either_end_is_in_another_communicator(busy, monkeypatch):
    import torch
    from pdsim_backends.transports.mover import MoverConfig
    from pdsim_backends.transports.region import Region
    from pdsim_backends.transports.two_sided import TwoSidedMover

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, cpu, sizes = torch.distributed.HashStore(), torch.device("cpu"), {"kv": 8, "slots": 8}
    configs = [MoverConfig(n, n == 0, "127.0.0.1", cpu, store, sizes) for n in range(2)]
    writer, receiver = movers = [TwoSidedMover(config, use_nccl=True) for config in configs]
    for mover, value in (writer, 7), (receiver, 0):
        for memory in mover.memory.values():
            memory.fill_(value)
    kv, slot = (Region.rows_of(space, 8, ((0, 1),)) for space in sizes)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda n: movers[n].link(1 - n, b""), range(2)))
        with configs[busy].nccl_lock:
            assert writer.move(1, slot, slot)  # host memory needs no communicator
            moved = threads.submit(writer.move, 1, kv, kv)
            assert not wait([moved], timeout=0.3).done
            assert not receiver.memory["kv"].any()
        assert moved.result()
    assert receiver.memory["kv"].tolist() == [7] * 8
    writer.unlink(1)
