"""The transports by name, and what each cannot do. Imports no torch."""

from dataclasses import dataclass

from pdsim.core.errors import InputError


@dataclass(frozen=True)
class TransportKind:
    name: str
    mooncake_protocol: str = ""
    needs_gpu: bool = False
    maps_peers: bool = False  # it writes through a mapping of the peer's GPU memory, on one host
    symmetric: bool = False  # all ranks allocate the same amount, in one process group
    reads: bool = True  # which a pull transfer needs
    crash_refusal: str = ""  # empty if a write to a dead peer merely fails


MOONCAKE_WARNING = "Mooncake listens on every interface, with no authentication"
NIXL_WARNING = "across hosts, UCX listens on every interface, with no authentication"
_MAPPED = "a writer keeps the dead rank's GPU memory mapped"
TRANSPORTS = {
    kind.name: kind
    for kind in (
        TransportKind("mooncake", "tcp"),
        TransportKind(
            "mooncake-intra", "nvlink_intra", needs_gpu=True, maps_peers=True, crash_refusal=_MAPPED
        ),
        TransportKind("mooncake-rdma", "rdma"),
        TransportKind(
            "nccl", needs_gpu=True, reads=False, crash_refusal="a send to a dead rank never ends"
        ),
        TransportKind(
            "symm-mem", needs_gpu=True, maps_peers=True, symmetric=True, crash_refusal=_MAPPED
        ),
        TransportKind("gloo", reads=False),
        TransportKind("nixl"),
    )
}


def find_transport(name: str) -> TransportKind:
    if name not in TRANSPORTS:
        raise InputError(f"there is no transport {name!r}; use one of {', '.join(TRANSPORTS)}")
    return TRANSPORTS[name]
