from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.real


def test_slots_go_through_host_memory_and_kv_through_the_inner_mover():
    import torch
    from pdsim_backends.transports.host_slots import HostSlotsMover
    from pdsim_backends.transports.mover import MoverConfig, allocate
    from pdsim_backends.transports.region import Region

    calls = []

    def open_inner(config):
        assert list(config.sizes_bytes) == ["kv"]
        return SimpleNamespace(
            memory=allocate(config),
            peer_info=b"inner %d" % config.process,
            link=lambda *arguments: calls.append(arguments),
            move=lambda *arguments: calls.append(arguments) or False,
        )

    writer, reader = (
        HostSlotsMover(
            MoverConfig(process, not process, "127.0.0.1", torch.device("cpu"), None, sizes),
            open_inner,
        )
        for process, sizes in enumerate([{"kv": 64, "slots": 128}, {"kv": 64, "slots": 256}])
    )
    writer.link(1, reader.peer_info)
    writer.memory["slots"][64:] = 7
    source, target = (Region.rows_of("slots", 64, ((slot, 1),)) for slot in (1, 2))
    assert writer.move(1, source, target)
    assert reader.memory["slots"].tolist() == [0] * 128 + [7] * 64 + [0] * 64
    kv = Region.rows_of("kv", 64, ((0, 1),))
    assert not writer.move(1, kv, kv)
    assert calls == [(1, b"inner 1"), (1, kv, kv)]
