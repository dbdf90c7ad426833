"""Mooncake reports success, or failure, where neither is the whole truth."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from pdsim.core.errors import InputError
from tests.backends.support import deployment_of, run_real

pytestmark = pytest.mark.real


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="there is an adapter")
def test_rdma_without_an_adapter_does_not_pass_over_tcp():
    with pytest.raises(InputError, match="Mooncake finds no active RDMA adapter"):
        run_real(("cpu", "mooncake-rdma"), deployment_of())


RECEIVER = """
import ctypes, sys, mooncake.engine
engine, memory = mooncake.engine.TransferEngine(), ctypes.create_string_buffer(8)
engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
engine.register_memory(ctypes.addressof(memory), 8)
print(engine.get_rpc_port(), ctypes.addressof(memory), flush=True)
for _ in sys.stdin:
    print(memory.raw[0], flush=True)
"""


def test_a_write_that_times_out_may_still_land_and_one_to_the_dead_may_not(monkeypatch):
    import msgspec
    import torch
    from pdsim_backends.transports.mooncake import MooncakeMover
    from pdsim_backends.transports.mover import MoverConfig
    from pdsim_backends.transports.region import Region

    settings = {"MC_TRANSFER_TIMEOUT": 5, "MC_FORCE_TCP": 1, "MC_TCP_BIND_ADDRESS": "127.0.0.1"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    mover = MooncakeMover(
        MoverConfig(0, True, "127.0.0.1", torch.device("cpu"), None, {"kv": 8}), "tcp"
    )
    region, pipe = Region.rows_of("kv", 8, ((0, 1),)), subprocess.PIPE

    def write(value):
        mover.memory["kv"].fill_(value)
        return mover.move(1, region, region)

    def received():
        print(file=receiver.stdin, flush=True)
        return int(receiver.stdout.readline())

    command = [sys.executable, "-c", RECEIVER]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as receiver:
        try:
            port, base = map(int, receiver.stdout.readline().split())
            mover.link(1, msgspec.msgpack.encode((f"127.0.0.1:{port}", {"kv": base})))
            assert (write(1), received()) == (True, 1)
            receiver.send_signal(signal.SIGSTOP)
            os.waitpid(receiver.pid, os.WUNTRACED)
            assert write(2) is None
            receiver.send_signal(signal.SIGCONT)
            deadline_s = time.monotonic() + 30
            while received() != 2:
                assert time.monotonic() < deadline_s
                time.sleep(0.01)
        finally:
            receiver.kill()
    assert write(3) is False


@pytest.fixture
def open_mover(monkeypatch):
    """On a stand-in for an engine that has one adapter."""
    import torch
    from pdsim_backends.transports import mooncake
    from pdsim_backends.transports.mover import MoverConfig

    def open_mover(protocol, devices="", device="cpu", registration_status=0):
        engine = SimpleNamespace(
            get_local_topology=lambda names: json.dumps({"cpu:0": [[], ["mlx5_0"]]}),
            initialize=lambda *_: 0,
            register_memory=lambda *_: registration_status,
            get_rpc_port=lambda: 1,
        )
        module = SimpleNamespace(TransferEngine=lambda: engine)
        memory = SimpleNamespace(data_ptr=lambda: 0, nbytes=8, device=torch.device(device))
        monkeypatch.setitem(sys.modules, "mooncake.engine", module)
        monkeypatch.setattr(mooncake, "allocate", lambda config: {"kv": memory})
        monkeypatch.setattr(mooncake, "_PEER_MEMORY_MODULES", ())
        monkeypatch.setattr(os, "environ", os.environ | {mooncake.DEVICES_VARIABLE: devices})
        config = MoverConfig(0, True, "127.0.0.1", memory.device, None, {})
        return mooncake.MooncakeMover(config, protocol)

    return open_mover


def test_a_misspelt_adapter_is_refused_even_beside_a_good_one(open_mover):
    assert open_mover("rdma").peer_info == open_mover("rdma", " mlx5_0, ").peer_info
    with pytest.raises(InputError, match="no active RDMA adapter named mlx5_l,"):
        open_mover("rdma", "mlx5_0, mlx5_l")


def test_a_build_without_the_intra_node_transport_is_refused(open_mover):
    with pytest.raises(InputError, match="no intra-node transport"):
        open_mover("nvlink_intra")


@pytest.mark.parametrize(
    ("device", "advice"), [("cuda", "modprobe nvidia_peermem"), ("cpu", "ulimit")]
)
def test_a_failed_registration_names_its_likely_cause(open_mover, device, advice):
    with pytest.raises(InputError, match=advice):
        open_mover("rdma", device=device, registration_status=-1)
