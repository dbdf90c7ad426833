"""All of a forward pass that depends on how many tokens it has, and not on their past."""

from msgspec.structs import replace

from pdsim.core.keys import Role
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.engines import Engine
from pdsim.scenario.footprint import Weights, footprint_of
from pdsim.scenario.hardware import Hardware
from pdsim.sim.costs.experts import Experts
from pdsim.sim.costs.rates import Product, Rates, product_ns
from pdsim.sim.costs.small_kernels import activation_elements, kernel_count
from pdsim.sim.interconnect import Interconnect

_WIDEST_UNBALANCED_EP = 8
_EXPERT_LAUNCHES = 14  # what choosing and configuring their kernels costs the host, in launches
# Single-batch overlap runs the shared experts and the last of an expert's three products beside
# the exchange.
_OVERLAPPED_OF_EXPERTS = 1 / 3


class Passes:
    def __init__(
        self,
        deployment: Deployment,
        role: Role,
        hardware: Hardware,
        engine: Engine | None,
        rates: Rates,
    ) -> None:
        model, scenario, layout = deployment.model, deployment.scenario, deployment.layouts[role]
        side = scenario.side(role)
        self.notes: list[str] = []
        has_wide_dp = layout.dp_size > 1 and layout.tp_size > hardware.gpus_per_node
        if engine and model.experts and has_wide_dp and layout.ep_size == 1:
            layout = replace(layout, ep_size=layout.tp_size)
            self.notes.append(
                f"{role} has DP attention over several nodes and no ep_size, so it is timed "
                f"with ep_size {layout.ep_size}"
            )
        self._layout, self._two_batches = layout, side.enable_two_batch_overlap
        self._overlaps = self._two_batches or side.enable_single_batch_overlap
        self._is_sent = bool(model.experts) and layout.dp_size > 1
        if engine or layout.ep_size > 1:
            is_wide = layout.dp_size > 1 or layout.tp_size > hardware.domain_size or self._overlaps
            self._is_sent = bool(model.experts) and is_wide and layout.ep_size == layout.tp_size > 1
        if self._overlaps and not self._is_sent:
            self._two_batches = self._overlaps = False
            self.notes.append(
                f"{role}'s batch overlap is ignored: it hides the experts' all-to-all, which "
                "needs a model with experts and an ep_size equal to tp_size"
            )
        self._hidden_share = 1 - (engine or Engine()).overlap_exposure
        self._wires = Interconnect(hardware, scenario.link, scenario.dtype, side.all_reduce)
        self._token_bytes = model.hidden_size * model.activation_element_bytes

        is_balanced = side.enable_eplb
        if is_balanced is None:
            is_balanced = layout.ep_size > _WIDEST_UNBALANCED_EP or layout.redundant_experts > 0
        skew = None
        if engine:
            skew = engine.balanced_skew if is_balanced else engine.expert_skew
        footprint = footprint_of(model, layout)
        self.shares = footprint.shares
        self._mixers: list[Product] = []
        self._mlps: list[Product] = []
        self._experts: list[Experts] = []
        kernels = self._token_ns = 0.0
        self._mixer_layers = self._dense_layers = self._expert_layers = 0.0
        for share in footprint.shares:
            self._mixers += rates.products(share.mixer, share.count)
            self._mlps += rates.products(share.mlp, share.count)
            kernels += share.count * kernel_count(share, rates)
            if rates.counts_activations:
                elements = activation_elements(share, model.hidden_size, layout.dense_tp_size)
                self._token_ns += share.count * 2 * elements / rates.memory
            self._mixer_layers += share.count * bool(share.mixer)
            if share.layer.moe:
                self._experts.append(Experts(share, layout, rates, skew, self._is_sent))
                self._expert_layers += share.count
            elif share.mlp:
                self._dense_layers += share.count

        overhead = hardware.overhead
        self._fixed_ns = footprint.layers * overhead.layer_us * 1e3 + kernels * rates.kernel_ns
        self.launches = kernels + _EXPERT_LAUNCHES * self._expert_layers
        self._request_ns = (overhead.request_us + (engine.request_us if engine else 0)) * 1e3
        # The head's time is spread over the pipeline stages.
        head = footprint.head_parameters / layout.pp_size
        if engine:
            precision = model.head_precision
            weights = Weights(head, head * precision.bits / 8, precision.matmul)
            self._head_groups = layout.dense_tp_size // layout.attn_tp_size
        else:
            # Stored profiles were fitted with the head at the FP8 rate beside FP8 weights.
            weights = Weights(head, head * model.activation_element_bytes, "bf16")
            if model.weight_element_bytes == 1:
                weights = Weights(weights.size_bytes, weights.size_bytes, "fp8")
            self._head_groups = 1
        self._head = rates.products([weights], 1)

    def total_ns(self, tokens: int, sampled: int, group_tokens: int, is_decode: bool) -> float:
        """`group_tokens` counts the tokens of every DP-attention group."""
        return self.layers_ns(tokens, group_tokens, is_decode) + self.sampling_ns(sampled)

    def sampling_ns(self, sampled: int) -> float:
        return product_ns(self._head, sampled * self._head_groups) + sampled * self._request_ns

    def layers_ns(self, tokens: int, group_tokens: int, is_decode: bool) -> float:
        group_tokens = max(group_tokens, tokens)
        if self._two_batches and group_tokens >= 2 * self._layout.dp_size:
            return 2 * self._batch_ns(tokens / 2, group_tokens / 2, is_decode, is_half=True)
        return self._batch_ns(tokens, group_tokens, is_decode, is_half=False)

    def _batch_ns(
        self, tokens: float, group_tokens: float, is_decode: bool, is_half: bool
    ) -> float:
        layout = self._layout
        dense_tokens = group_tokens if layout.dense_tp_size == layout.tp_size else tokens
        mlp_ns = product_ns(self._mlps, dense_tokens)
        experts_ns = exchange_ns = 0.0
        for experts in self._experts:
            experts_ns += experts.compute_ns(group_tokens)
            if self._is_sent:
                exchange_ns += experts.exchange_ns(self._wires, group_tokens, is_decode)
        compute_ns = product_ns(self._mixers, tokens) + mlp_ns + experts_ns
        compute_ns += self._fixed_ns + tokens * self._token_ns
        if self._overlaps:
            cover_ns = compute_ns if is_half else mlp_ns + _OVERLAPPED_OF_EXPERTS * experts_ns
            exchange_ns -= self._hidden_share * min(exchange_ns, cover_ns)
        if layout.world_size > 1:
            exchange_ns += self._collectives_ns(tokens, dense_tokens, group_tokens)
        return compute_ns + exchange_ns

    def _collectives_ns(self, tokens: float, dense_tokens: float, group_tokens: float) -> float:
        """Under DP attention a gather and a scatter move as much as the all-reduce counted here."""
        layout, wires, token_bytes = self._layout, self._wires, self._token_bytes
        all_reduces = (
            (self._mixer_layers, layout.attn_tp_size, tokens),
            (self._dense_layers, layout.dense_tp_size, dense_tokens),
            (0 if self._is_sent else self._expert_layers, layout.tp_size, group_tokens),
        )
        total_ns = 0.0
        for layers, ranks, count in all_reduces:
            if layers:
                total_ns += layers * wires.all_reduce_ns(ranks, count * token_bytes)
        if layout.pp_size > 1:
            total_ns += wires.send_ns(layout.world_size, tokens * token_bytes / layout.tp_size)
        return total_ns
