"""Mooncake reports success, or failure, where neither is the whole truth."""

import json
import os
import sys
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
