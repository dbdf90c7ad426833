"""Finds what the GPUs of a group have in common."""

import socket
from importlib import import_module

import msgspec
import torch

from pdsim.protocols.choice import Fabric
from pdsim_backends.groups.reducers.reducer import gather
from pdsim_backends.ipc.channel import Channel
from pdsim_backends.lamport.driver import bindings
from pdsim_backends.requirements import is_installed


class _Member(msgspec.Struct, array_like=True):
    host: str
    device: int
    compute_capability: int
    multicast: bool
    nccl_version: int


def survey_gpus(channel: Channel, index: int) -> Fabric:
    """Collective. `index` is this rank's GPU."""
    mine = _Member(
        host=socket.gethostname(),
        device=index,
        compute_capability=torch.cuda.get_device_capability(index)[0],
        multicast=has_multicast(index),
        nccl_version=nccl_version() if is_installed("nccl.core") else 0,
    )
    members = gather(channel, mine)
    others = {member.device for member in members} - {index}
    peer_access = all(member.host == mine.host for member in members) and all(
        torch.cuda.can_device_access_peer(index, other) for other in others
    )
    nvlink = peer_access and all(_has_nvlink(index, other) for other in others)
    own_cards = len(others) + 1 == len(members)
    return Fabric(
        world_size=len(members),
        compute_capability=min(member.compute_capability for member in members),
        multicast=own_cards and all(member.multicast for member in members),
        peer_access=all(gather(channel, peer_access)),
        nvlink=all(gather(channel, nvlink)),
        nccl_version=min(member.nccl_version for member in members),
    )


def has_multicast(device_index: int) -> bool:
    cuda = torch._C._autograd.DeviceType.CUDA
    return torch._C._distributed_c10d._SymmetricMemory.has_multicast_support(cuda, device_index)


def nccl_version() -> int:
    major, minor, patch = import_module("torch.cuda.nccl").version()[:3]
    return int(major * 10000 + minor * 100 + patch)


def _has_nvlink(index: int, other: int) -> bool:
    """NVLink carries atomics between GPUs, and PCIe does not."""
    if not is_installed("cuda.bindings"):
        return False
    cuda = bindings("driver")
    atomics = cuda.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    status, has_atomics = cuda.cuDeviceGetP2PAttribute(atomics, index, other)
    return not int(status) and bool(has_atomics)
