"""The rates that one GPU reaches, and the time of a matrix product at those rates."""

from collections.abc import Iterable
from math import hypot
from typing import NamedTuple

from pdsim.scenario.engines import Engine
from pdsim.scenario.footprint import Weights
from pdsim.scenario.hardware import Hardware, Kernels

_MOST_OF_A_PEAK = 0.95
_ALIKE = Kernels(latency_us=0, experts=1, widening=1)


class Product(NamedTuple):
    """Some weights, by the time to read them and to multiply one token by them."""

    read_ns: float
    token_ns: float


def product_ns(products: Iterable[Product], tokens: float) -> float:
    """A roofline with a rounded corner: near it, kernels reach neither peak."""
    total_ns = 0.0
    if tokens:
        for read_ns, token_ns in products:
            total_ns += hypot(read_ns, token_ns * tokens)
    return total_ns


class Rates:
    def __init__(self, hardware: Hardware, engine: Engine | None, has_fp8_kv: bool) -> None:
        shares, kernels = hardware.efficiency, hardware.kernels or _ALIKE
        self.kernels, self.counts_activations = kernels, hardware.kernels is not None
        self.expert_factor = engine.expert_factor if engine else 1
        compute = 1e3 * (engine.compute_share if engine else 1)
        memory = hardware.memory_gb_per_s * (engine.memory_share if engine else 1)
        self.kernel_ns = kernels.latency_us * 1e3 * (engine.kernel_factor if engine else 1)
        self.memory = memory * shares.memory
        self.state_memory = memory * (shares.kv_memory or shares.memory)
        is_slowed = has_fp8_kv and not (engine and engine.has_fast_fp8_kv)
        self.kv_memory = self.state_memory * (kernels.fp8_kv if is_slowed else 1)
        self.attention = hardware.bf16_tflops * compute * shares.attention
        self.decode_attention = self.attention * (
            kernels.fp8_decode_attention if has_fp8_kv else kernels.decode_attention
        )
        self.matmul = {"bf16": hardware.bf16_tflops * compute * shares.matmul}
        factor = engine.quantised_factor if engine and hardware.kernels else 1
        narrow = (
            ("fp8", hardware.fp8_tflops, kernels.fp8),
            ("fp4", hardware.fp4_tflops, kernels.fp4),
        )
        for name, peak, share in narrow:
            if peak:
                rate = peak * compute * shares.matmul * share
                self.matmul[name] = min(rate * factor, max(rate, _MOST_OF_A_PEAK * peak * 1e3))

    def quantises(self, weights: Iterable[Weights]) -> bool:
        """Whether activations are narrowed for these, which takes a kernel."""
        return any(each.matmul != "bf16" and each.matmul in self.matmul for each in weights)

    def products(self, weights: Iterable[Weights], count: float, share: float = 1) -> list[Product]:
        """Of `count` layers. A format that the GPU lacks is widened to bf16 as it is read."""
        products = []
        for each in weights:
            is_widened = each.size_bytes < each.parameters and not self.quantises([each])
            memory = self.memory * (self.kernels.widening if is_widened else 1)
            matmul = self.matmul.get(each.matmul, self.matmul["bf16"]) * share
            read_ns, token_ns = each.size_bytes / memory, 2 * each.parameters / matmul
            products.append(Product(count * read_ns, count * token_ns))
        return products
