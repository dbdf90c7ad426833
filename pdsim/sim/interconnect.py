"""The time of collectives: the profile's fits within an NVLink domain, the link between domains."""

from pdsim.protocols.choice import FIRST_NCCL_WITH_WINDOWS, Fabric, choose_all_reduce
from pdsim.scenario.hardware import AllReduceFit, Hardware
from pdsim.scenario.models.layers import Moe
from pdsim.scenario.schema import AllReduceChoice, Link

# These go by NCCL's rings or through the host. The others read their peers' memory directly.
_LIKE_NCCL = ("nccl", "nccl-window", "mooncake", "shm", "gloo")
_QUICK_BYTES = 9 / 16  # it sends 8-bit integers and their scales
_LOW_LATENCY_SHARE = 0.77  # of NVLink's rate, that DeepEP's decode kernels reach


class Interconnect:
    """Sizes are the bytes that one rank puts in."""

    def __init__(
        self, hardware: Hardware, link: Link, dtype: str = "bf16", forced: AllReduceChoice = "auto"
    ) -> None:
        self._hardware, self._dtype, self._forced = hardware, dtype, forced
        self._domain_size = hardware.domain_size
        self._link_rate = min(link.bandwidth_gb_per_s, hardware.network_gb_per_s or float("inf"))
        self._link_latency_ns = link.latency_us * 1e3
        exchange_us = hardware.all_to_all.network_latency_us if hardware.all_to_all else 0
        self._hop_latency_ns = max(self._link_latency_ns, exchange_us * 1e3)
        self._nearest: dict[tuple[int, str], AllReduceFit] = {}
        self._fabrics: dict[int, Fabric] = {}
        # A ring's latency goes on growing with its ranks, as it does within a domain.
        self._rank_latency_ns = 0.0
        few, many = self._fit(2, "nccl"), self._fit(self._domain_size, "nccl")
        if hardware.engine and many.ranks > few.ranks:
            growth_us = max(0, many.latency_us - few.latency_us)
            self._rank_latency_ns = growth_us * 1e3 / (many.ranks - few.ranks)

    def all_reduce_ns(self, ranks: int, size_bytes: float) -> float:
        if ranks == 1 or not size_bytes:
            return 0
        local, domains = min(ranks, self._domain_size), -(-ranks // self._domain_size)
        # Between domains, each GPU reduces its own slice round a ring of its counterparts.
        hop_ns = self._hop_latency_ns + size_bytes / local / domains / self._link_rate
        near_ns = self._near_all_reduce_ns(local, self._algorithm(ranks, size_bytes), size_bytes)
        return near_ns + 2 * (domains - 1) * hop_ns + (ranks - local) * self._rank_latency_ns

    def all_to_all_ns(self, ranks: int, size_bytes: float) -> float:
        if ranks == 1 or not size_bytes:
            return 0
        local, per_peer = min(ranks, self._domain_size), size_bytes / ranks
        near_ns = self._near_ns(local, (local - 1) * per_peer)
        return max(near_ns, self._far_ns((ranks - local) * per_peer))

    def expert_exchange_ns(
        self, ranks: int, moe: Moe, tokens: float, sent_element_bytes: float, is_decode: bool
    ) -> float:
        """Dispatching each rank's `tokens` to their experts, and combining what comes back."""
        fit, local = self._hardware.all_to_all, min(ranks, self._domain_size)
        if not fit:
            return 2 * self.all_to_all_ns(ranks, tokens * moe.per_token * moe.token_size * 2)
        if not tokens:
            return 0
        if is_decode:  # a copy goes straight to each expert
            near = moe.per_token * (local - 1) / ranks / _LOW_LATENCY_SHARE
            far = moe.per_token * (ranks - local) / ranks
        else:  # one copy goes to each domain, which passes one on to each of its ranks
            domains = -(-ranks // local)
            most = moe.groups_per_token if moe.groups >= domains > 1 else domains
            near = _distinct(ranks, moe.per_token)
            far = min(_distinct(domains, moe.per_token), most) * (1 - 1 / domains)
        copy_bytes = tokens * moe.token_size * (sent_element_bytes + 2)
        latency_us = fit.network_latency_us if ranks > local else fit.latency_us
        slowest = max(near / fit.gb_per_s, far / (self._link_rate * fit.network_share))
        return 2 * latency_us * 1e3 + copy_bytes * slowest

    def send_ns(self, ranks: int, size_bytes: float) -> float:
        """Between two of this many ranks, over the slowest hop that they span."""
        if ranks > self._domain_size:
            return self._far_ns(size_bytes)
        return self._near_ns(2, size_bytes)

    def _near_all_reduce_ns(self, ranks: int, algorithm: str, size_bytes: float) -> float:
        fit = self._fit(ranks, algorithm)
        own_ns = fit.latency_us * 1e3 + size_bytes / fit.gb_per_s
        if fit.algorithm == algorithm or algorithm in _LIKE_NCCL:
            return own_ns
        custom = self._fit(ranks, "custom")
        if custom.algorithm != "custom":
            return own_ns
        if algorithm == "deterministic":  # one shot at any size: each rank reads all of its peers
            return custom.latency_us * 1e3 + (ranks - 1) * size_bytes / _wire_rate(fit)
        if algorithm == "quick":
            return custom.latency_us * 1e3 + _QUICK_BYTES * size_bytes / custom.gb_per_s
        return min(own_ns, custom.latency_us * 1e3 + size_bytes / custom.gb_per_s)

    def _near_ns(self, ranks: int, size_bytes: float) -> float:
        fit = self._fit(ranks, "nccl")
        return fit.latency_us * 1e3 + size_bytes / _wire_rate(fit)

    def _far_ns(self, size_bytes: float) -> float:
        return self._link_latency_ns + size_bytes / self._link_rate if size_bytes else 0

    def _algorithm(self, ranks: int, size_bytes: float) -> str:
        if ranks not in self._fabrics:
            self._fabrics[ranks] = Fabric(
                world_size=ranks,
                compute_capability=self._hardware.compute_capability[0],
                multicast=self._hardware.multicast,
                peer_access=ranks <= self._domain_size,
                nccl_version=FIRST_NCCL_WITH_WINDOWS,
            )
        fabric = self._fabrics[ranks]
        return choose_all_reduce(fabric, self._dtype, round(size_bytes), forced=self._forced)

    def _fit(self, ranks: int, algorithm: str) -> AllReduceFit:
        """That algorithm's if the profile has timed it, and otherwise NCCL's."""
        if (ranks, algorithm) not in self._nearest:
            self._nearest[ranks, algorithm] = min(
                self._hardware.all_reduce,
                key=lambda fit: (
                    fit.algorithm != algorithm,
                    fit.algorithm != "nccl",
                    abs(fit.ranks - ranks),
                    -fit.ranks,
                ),
            )
        return self._nearest[ranks, algorithm]


def _wire_rate(fit: AllReduceFit) -> float:
    """A ring all-reduce sends each byte 2 (n - 1) / n times."""
    return fit.gb_per_s * max(1, 2 * (fit.ranks - 1) / fit.ranks)


def _distinct(places: int, draws: int) -> float:
    return places * (1 - (1 - 1 / places) ** draws)
