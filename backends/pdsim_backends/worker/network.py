"""Tells gloo, NCCL, Mooncake and UCX where to listen."""

import os

import psutil

from pdsim_backends.ipc.addresses import is_loopback

# Shared memory is left out, since UCX cannot tell of a dead peer over it, as NIXL requires.
_UCX_ON_ONE_HOST = "tcp,cuda_copy,cuda_ipc"


def choose_interface(host: str, under_torchrun: bool) -> None:
    """A run on one host stays on loopback, whatever the environment says. Under torchrun the
    user's settings stand.
    """
    settings = _settings(host)
    if under_torchrun:
        settings = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(settings)
    if ":" in host:
        os.environ["MC_USE_IPV6"] = "1"  # Mooncake reads it as it is imported


def _settings(host: str) -> dict[str, str]:
    if is_loopback(host):
        loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
        interfaces = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        interfaces |= {"UCX_NET_DEVICES": loopback, "UCX_TLS": _UCX_ON_ONE_HOST}
        return interfaces | {"NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    # Left alone, gloo listens where the host's name points, which on Debian is loopback.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            return {"GLOO_SOCKET_IFNAME": interface}
    return {}
