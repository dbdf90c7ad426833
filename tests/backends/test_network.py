"""Which address a rank advertises, and which interface its libraries are given."""

import os
from types import SimpleNamespace

import pytest
from pdsim_backends.launch.torchrun import Route, reachable_address

# From the ranges that are reserved for documentation. Nothing here opens a socket.
ON_MASTER, ON_OTHER = Route("127.0.0.1", "127.0.1.1"), Route("192.0.2.8", "192.0.2.7")


def test_a_master_whose_name_is_loopback_learns_its_address_from_the_other_hosts():
    routes = [ON_MASTER, ON_MASTER, ON_OTHER]
    assert [reachable_address(r, routes) for r in routes] == ["192.0.2.7"] * 2 + ["192.0.2.8"]
    assert reachable_address(ON_MASTER, [ON_MASTER] * 2) == "127.0.0.1"
    assert reachable_address(Route("::1", "::1"), [Route("2001:db8::8", "2001:db8::7")]) == (
        "2001:db8::7"
    )


@pytest.fixture
def environment_after(monkeypatch):
    psutil = pytest.importorskip("psutil")
    from pdsim_backends.worker.network import choose_interface

    monkeypatch.setattr(
        psutil, "net_if_addrs", lambda: {"eth1": [SimpleNamespace(address="192.0.2.7")]}
    )

    def choose(host, under_torchrun, **before):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", before)
            choose_interface(host, under_torchrun)
        return before

    return choose


def test_across_hosts_infiniband_stays_on_and_gloo_gets_the_right_interface(environment_after):
    assert environment_after("192.0.2.7", True) == {"GLOO_SOCKET_IFNAME": "eth1"}


@pytest.mark.parametrize("host", ["192.0.2.7", "127.0.0.1"])
def test_under_torchrun_the_users_interfaces_stand(environment_after, host):
    own = {"GLOO_SOCKET_IFNAME": "ib0", "NCCL_SOCKET_IFNAME": "ib1", "NCCL_IB_DISABLE": "0"}
    assert environment_after(host, True, **own).items() >= own.items()


def test_a_run_on_one_host_stays_on_loopback(environment_after):
    after = environment_after("127.0.0.1", False, GLOO_SOCKET_IFNAME="eth0")
    assert after["GLOO_SOCKET_IFNAME"].startswith("lo")
    assert after["UCX_NET_DEVICES"] == after["GLOO_SOCKET_IFNAME"]
