"""How long one rank's work takes, from the model's shape and a hardware profile.

docs/cost-model.md gives the terms. Rates are held per nanosecond, in which 1 GB/s is 1 byte.
"""

from collections.abc import Sequence
from math import hypot, log2

from pdsim.core.keys import Role, ns_from_ms
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.footprint import footprint_of
from pdsim.sim.calibrated import ReachWatch
from pdsim.sim.interconnect import Interconnect
from pdsim.sim.power import Governor

_FIXED_TICK_NS = 1000
_COPY_LATENCY_NS = 10_000
_PASSES_KEPT = 4096


class CostModel:
    """Every answer is in whole nanoseconds, and every duration is positive."""

    def __init__(self, deployment: Deployment, role: Role) -> None:
        model, hardware = deployment.model, deployment.hardware
        self._model, self._hardware = model, hardware
        self._layout = layout = deployment.layouts[role]
        self._timing, self._scale = deployment.scenario.timing, deployment.scenario.cost_scale
        self._share = share = footprint_of(model, layout)
        scenario = deployment.scenario
        forced = scenario.side(role).all_reduce
        self._interconnect = Interconnect(hardware, scenario.link, scenario.dtype, forced)
        self._decode_steps: dict[tuple[int, int], tuple[int, int]] = {}
        self._prefill_passes: dict[tuple[int, ...], float] = {}

        peak_tflops = hardware.bf16_tflops
        if model.weight_element_bytes == 1:
            peak_tflops = hardware.fp8_tflops or peak_tflops
        self._matmul_rate = peak_tflops * 1e3 * hardware.efficiency.matmul
        self._memory_rate = hardware.memory_gb_per_s * hardware.efficiency.memory

        # A pair is one query token attending to one key token, over this rank's heads and layers.
        heads = share.layers * model.attention_heads / layout.attn_tp_size
        ns_per_width = 2 * heads / (hardware.bf16_tflops * 1e3 * hardware.efficiency.attention)
        width = model.head_dim + (model.mla_value_dim or model.head_dim)
        # In decode, MLA attends over the latent itself rather than expanding it.
        decode_width = 2 * model.mla_latent_size - model.mla_rope_dim or width
        self._pair_ns = width * ns_per_width
        kv_efficiency = hardware.efficiency.kv_memory or hardware.efficiency.memory
        self._kv_read_ns = share.kv_bytes_per_token / (hardware.memory_gb_per_s * kv_efficiency)
        self._context_token_ns = max(self._kv_read_ns, decode_width * ns_per_width)

        is_as_measured = not hardware.calibration or hardware.calibration.tp_size == layout.tp_size
        self._tile_factors = hardware.tiles.factors if is_as_measured else ()

        calibration = None if self._timing else hardware.calibration
        self._watch = calibration and ReachWatch(calibration)

        overhead = hardware.overhead
        tick_us = overhead.tick_us + overhead.control_us * log2(layout.tp_size)
        self.tick_ns = _FIXED_TICK_NS if self._timing else _whole(tick_us * 1e3)
        launch_us = overhead.launch_us + overhead.launch_request_us + overhead.launch_token_us
        self.has_launch_cost = bool(launch_us) and not self._timing
        self.turn_ns = 0 if self._timing else round(overhead.turn_us * 1e3)

    def new_governor(self) -> Governor | None:
        """For one GPU."""
        throttle = self._hardware.throttle
        return Governor(throttle) if throttle and not self._timing else None

    def prefill_ns(self, chunks: Sequence[tuple[int, int]], group_tokens: int) -> int:
        """One pipeline stage's pass over `(cached, new)` tokens of each request.

        `group_tokens` counts the new tokens of every DP-attention group.
        """
        if self._timing:
            return _whole(
                ns_from_ms(self._timing.prefill_ms * self._scale.prefill) / self._layout.pp_size
            )
        tokens = context = longest = pairs = 0
        for cached, new in chunks:
            tokens += new
            context += cached + new
            longest = max(longest, cached + new)
            pairs += new * cached + new * (new + 1) // 2
        if self._watch:
            self._watch.see("prefill_tokens", tokens)
            self._watch.see("prefill_context", longest)
        tiles = self._hardware.tiles
        fewest_pairs = longest * tiles.attention_queries
        attention_ns = max(max(pairs, fewest_pairs) * self._pair_ns, context * self._kv_read_ns)
        tile_count = -(-tokens // tiles.tokens)
        pass_ns = self._prefill_pass_ns(tile_count * tiles.tokens, len(chunks), group_tokens)
        if 0 < tile_count <= len(self._tile_factors):
            pass_ns *= self._tile_factors[tile_count - 1]
        return _whole((pass_ns + attention_ns) * self._scale.prefill)

    def decode_ns(self, batch_size: int, context_tokens: int, group_tokens: int) -> tuple[int, int]:
        """One step over this much context in all, and how much longer each next step takes.

        It is exactly linear, so that n steps taken at once end when n single steps would.
        """
        if self._watch:
            self._watch.see("decode_batch_size", batch_size)
            self._watch.see("decode_context", context_tokens)
        step = self._decode_steps.get((batch_size, group_tokens))
        if step is None:
            step = self._decode_steps[batch_size, group_tokens] = self._decode_step(
                batch_size, group_tokens
            )
        base_ns, growth_ns = step
        return base_ns + context_tokens * growth_ns // (batch_size or 1), growth_ns

    def launch_ns(self, batch_size: int, prefill_tokens: int) -> int:
        """The host's work before a pass can start, if `has_launch_cost`."""
        overhead = self._hardware.overhead
        launch_us = overhead.launch_us + batch_size * overhead.launch_request_us
        return round((launch_us + prefill_tokens * overhead.launch_token_us) * 1e3)

    def copy_ns(self, tokens: int) -> int:
        """Moving KV between the device and the host, in either direction."""
        kv_bytes = tokens * self._share.kv_bytes_per_token
        return _COPY_LATENCY_NS + round(kv_bytes / self._hardware.host_copy_gb_per_s)

    def notes(self) -> list[str]:
        """Where the answers so far went beyond what was calibrated."""
        return self._watch.notes(self._layout.tp_size) if self._watch else []

    def _prefill_pass_ns(self, *shape: int) -> float:
        pass_ns = self._prefill_passes.get(shape)
        if pass_ns is None:
            if len(self._prefill_passes) >= _PASSES_KEPT:
                self._prefill_passes.clear()
            pass_ns = self._prefill_passes[shape] = self._pass_ns(*shape)
        return pass_ns

    def _decode_step(self, batch_size: int, group_tokens: int) -> tuple[int, int]:
        scale = self._scale.decode
        if self._timing:
            return _whole(ns_from_ms(self._timing.decode_ms * scale)), 0
        base_ns = _whole(self._pass_ns(batch_size, batch_size, group_tokens) * scale)
        return base_ns, round(self._context_token_ns * batch_size * scale)

    def _pass_ns(self, tokens: int, sampled: int, group_tokens: int) -> float:
        """All of a forward pass but attention over the context."""
        model, share = self._model, self._share
        group_tokens = max(group_tokens, tokens)
        total_ns = (
            self._matmul_ns(share.attention_parameters, tokens)
            + self._matmul_ns(share.mlp_parameters, group_tokens)
            + self._head_ns(sampled)
            + self._communication_ns(tokens, group_tokens)
            + share.layers * self._hardware.overhead.layer_us * 1e3
            + sampled * self._hardware.overhead.request_us * 1e3
        )
        if experts := model.experts:
            # Tokens pick experts evenly at random, and only those picked are read.
            chance = experts.per_token / experts.routed
            picked = 1 - (1 - chance) ** group_tokens
            if picked:
                tokens_each = group_tokens * chance / picked
                total_ns += self._matmul_ns(share.routed_parameters * picked, tokens_each)
        return total_ns

    def _matmul_ns(self, parameters: float, tokens: float) -> float:
        """A roofline with a rounded corner: near it, kernels reach neither peak."""
        if not tokens:
            return 0
        read_ns = parameters * self._model.weight_element_bytes / self._memory_rate
        return hypot(read_ns, 2 * parameters * tokens / self._matmul_rate)

    def _head_ns(self, sampled: int) -> float:
        """The head is never quantised. Its time is spread over the pipeline stages."""
        widening = self._model.activation_element_bytes / self._model.weight_element_bytes
        parameters = self._share.head_parameters * widening / self._layout.pp_size
        return self._matmul_ns(parameters, sampled)

    def _communication_ns(self, tokens: int, group_tokens: int) -> float:
        model, layout, share, wires = self._model, self._layout, self._share, self._interconnect
        token_bytes = model.hidden_size * model.activation_element_bytes
        after_attention_ns = wires.all_reduce_ns(layout.attn_tp_size, tokens * token_bytes)
        # Under DP attention this is a gather and a scatter, which move as much as an all-reduce.
        around_mlp_ns = wires.all_reduce_ns(layout.tp_size, group_tokens * token_bytes)
        total_ns = share.layers * (after_attention_ns + around_mlp_ns)
        if model.experts and layout.dp_size > 1:
            routed_bytes = group_tokens / layout.tp_size * model.experts.per_token * token_bytes
            dispatch_and_combine_ns = 2 * wires.all_to_all_ns(layout.tp_size, routed_bytes)
            total_ns += share.expert_layers * (dispatch_and_combine_ns - around_mlp_ns)
        if layout.pp_size > 1:
            total_ns += wires.send_ns(layout.world_size, tokens * token_bytes / layout.tp_size)
        return total_ns


def _whole(nanoseconds: float) -> int:
    return max(1, round(nanoseconds))
