"""The time of collectives between GPUs: the profile's fit within a node, the link between nodes."""

from pdsim.protocols.choice import FIRST_NCCL_WITH_WINDOWS, Algorithm, Fabric, choose_all_reduce
from pdsim.scenario.hardware import AllReduceFit, Hardware
from pdsim.scenario.schema import AllReduceChoice, Link


class Interconnect:
    """Sizes are the bytes that one rank puts in."""

    def __init__(
        self, hardware: Hardware, link: Link, dtype: str = "bf16", forced: AllReduceChoice = "auto"
    ) -> None:
        self._hardware, self._dtype, self._forced = hardware, dtype, forced
        self._fits, self._node_size = hardware.all_reduce, hardware.gpus_per_node
        self._link_rate, self._link_latency_ns = link.bandwidth_gb_per_s, link.latency_us * 1e3

    def all_reduce_ns(self, ranks: int, size_bytes: float) -> float:
        if ranks == 1 or not size_bytes:
            return 0
        local, nodes = min(ranks, self._node_size), -(-ranks // self._node_size)
        fit = self._fit(local, self._algorithm(ranks, size_bytes))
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

    def _algorithm(self, ranks: int, size_bytes: float) -> Algorithm:
        fabric = Fabric(
            world_size=ranks,
            compute_capability=self._hardware.compute_capability[0],
            multicast=self._hardware.multicast,
            peer_access=ranks <= self._node_size,
            nccl_version=FIRST_NCCL_WITH_WINDOWS,
        )
        return choose_all_reduce(fabric, self._dtype, round(size_bytes), forced=self._forced)

    def _fit(self, ranks: int, algorithm: Algorithm = "nccl") -> AllReduceFit:
        """An algorithm that the profile has not timed is taken to be as fast as NCCL."""
        return min(
            self._fits,
            key=lambda fit: (
                fit.algorithm != algorithm,
                fit.algorithm != "nccl",
                abs(fit.ranks - ranks),
                -fit.ranks,
            ),
        )
