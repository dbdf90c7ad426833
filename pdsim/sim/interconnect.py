"""The time of collectives between GPUs: the profile's fit within a node, the link between nodes."""

from pdsim.scenario.hardware import AllReduceFit, Hardware
from pdsim.scenario.schema import Link


class Interconnect:
    """Sizes are the bytes that one rank puts in."""

    def __init__(self, hardware: Hardware, link: Link) -> None:
        self._fits, self._node_size = hardware.all_reduce, hardware.gpus_per_node
        self._link_rate, self._link_latency_ns = link.bandwidth_gb_per_s, link.latency_us * 1e3

    def all_reduce_ns(self, ranks: int, size_bytes: float) -> float:
        if ranks == 1 or not size_bytes:
            return 0
        local, nodes = min(ranks, self._node_size), -(-ranks // self._node_size)
        fit = self._fit(local)
        # Between nodes, each GPU reduces its own slice round a ring of its counterparts.
        hop_ns = self._link_latency_ns + size_bytes / local / nodes / self._link_rate
        return fit.latency_us * 1e3 + size_bytes / fit.gb_per_s + 2 * (nodes - 1) * hop_ns

    def all_to_all_ns(self, ranks: int, size_bytes: float) -> float:
        if ranks == 1 or not size_bytes:
            return 0
        local, per_peer = min(ranks, self._node_size), size_bytes / ranks
        near_ns = self._within_node_ns(local, (local - 1) * per_peer)
        return max(near_ns, self._between_nodes_ns((ranks - local) * per_peer))

    def send_ns(self, ranks: int, size_bytes: float) -> float:
        """Between two of this many ranks, over the slowest hop that they span."""
        if ranks > self._node_size:
            return self._between_nodes_ns(size_bytes)
        return self._within_node_ns(2, size_bytes)

    def _within_node_ns(self, ranks: int, size_bytes: float) -> float:
        fit = self._fit(ranks)
        # A ring all-reduce sends each byte 2 (n - 1) / n times, which gives the wire's own rate.
        wire_rate = fit.gb_per_s * max(1, 2 * (fit.ranks - 1) / fit.ranks)
        return fit.latency_us * 1e3 + size_bytes / wire_rate

    def _between_nodes_ns(self, size_bytes: float) -> float:
        return self._link_latency_ns + size_bytes / self._link_rate if size_bytes else 0

    def _fit(self, ranks: int) -> AllReduceFit:
        return min(self._fits, key=lambda fit: (abs(fit.ranks - ranks), -fit.ranks))
