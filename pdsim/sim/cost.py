"""How long one rank's work takes, from the model's layers, a hardware profile and the engine.

docs/cost-model.md gives the terms.
"""

from collections.abc import Sequence
from functools import cached_property
from math import log2

from pdsim.core.keys import Role, ns_from_ms
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.footprint import footprint_of
from pdsim.scenario.hardware import engine_of, for_own_executor
from pdsim.sim.calibrated import ReachWatch
from pdsim.sim.costs.mixers import Mixers
from pdsim.sim.costs.passes import Passes
from pdsim.sim.costs.rates import Rates
from pdsim.sim.power import Governor

_FIXED_TICK_NS = 1000
_COPY_LATENCY_NS = 10_000
_PASSES_KEPT = 4096
_MOST_DECODE_ROWS = 128
_FOR_EVER = 1 << 40


class CostModel:
    """Every answer is in whole nanoseconds, and every duration is positive.

    `group_tokens` counts the new tokens of every DP-attention group.
    """

    def __init__(self, deployment: Deployment, role: Role) -> None:
        scenario, model, hardware = deployment.scenario, deployment.model, deployment.hardware
        self._deployment, self._role = deployment, role
        self._layout = layout = deployment.layouts[role]
        self._timing, self._scale = scenario.timing, scenario.cost_scale
        self._engine = engine = None if self._timing else engine_of(scenario, hardware, model)
        self._hardware = hardware = hardware if engine else for_own_executor(hardware)
        self._decode_steps: dict[tuple[int, ...], tuple[int, int]] = {}
        self._prefill_passes: dict[tuple[int, ...], float] = {}

        is_as_measured = not hardware.calibration or hardware.calibration.tp_size == layout.tp_size
        self._tile_factors = hardware.tiles.factors if is_as_measured else ()
        calibration = None if self._timing else hardware.calibration
        self._watch = calibration and ReachWatch(calibration)

        overhead = hardware.overhead
        tick_us = overhead.tick_us + overhead.control_us * log2(layout.tp_size)
        self.tick_ns = _FIXED_TICK_NS if self._timing else _whole(tick_us * 1e3)
        self._launch_us = overhead.launch_us, overhead.launch_request_us, overhead.launch_token_us
        if engine:
            host = engine.host_factor
            self._launch_us = host * engine.step_us, host * engine.step_request_us, 0
        self.has_launch_cost = any(self._launch_us) and not self._timing
        self.turn_ns = 0 if self._timing else round(overhead.turn_us * 1e3)
        # Whether a step's growth changes with its context, so that `linear_steps` matters.
        self.has_bends = not self._timing and any(
            attention.window or attention.top_k
            for share in footprint_of(model, layout).shares
            if (attention := share.layer.attention)
        )

    # A search builds a cost model for every execution, most of them with fixed times.

    @cached_property
    def _rates(self) -> Rates:
        return Rates(self._hardware, self._engine, self._deployment.model.kv_element_bytes == 1)

    @cached_property
    def _passes(self) -> Passes:
        return Passes(self._deployment, self._role, self._hardware, self._engine, self._rates)

    @cached_property
    def _mixers(self) -> Mixers:
        return Mixers(self._passes.shares, self._rates, self._hardware.tiles)

    def new_governor(self) -> Governor | None:
        """For one GPU."""
        throttle = self._hardware.throttle
        return Governor(throttle) if throttle and not self._timing else None

    def prefill_ns(self, chunks: Sequence[tuple[int, int]], group_tokens: int) -> int:
        """One pipeline stage's pass over `(cached, new)` tokens of each request."""
        return self.mixed_ns(chunks, 0, 0, group_tokens)

    def mixed_ns(
        self,
        chunks: Sequence[tuple[int, int]],
        decode_rows: int,
        decode_context: int,
        group_tokens: int,
    ) -> int:
        """A prefill that also takes a decode step for these rows, with this much context in all."""
        if self._timing:
            return _whole(
                ns_from_ms(self._timing.prefill_ms * self._scale.prefill) / self._layout.pp_size
            )
        tokens = decode_rows
        for _, new in chunks:
            tokens += new
        if self._watch:
            self._watch.see("prefill_tokens", tokens - decode_rows)
            self._watch.see("prefill_context", max(map(sum, chunks), default=0))
        tile_tokens = self._hardware.tiles.tokens
        tile_count = -(-tokens // tile_tokens)
        shape = tile_count * tile_tokens, len(chunks) + decode_rows, group_tokens
        pass_ns = self._prefill_passes.get(shape) or self._prefill_pass_ns(*shape)
        if 0 < tile_count <= len(self._tile_factors):
            pass_ns *= self._tile_factors[tile_count - 1]
        pass_ns += self._mixers.prefill_ns(chunks)
        if decode_rows:
            stretch = self._mixers.stretch_of(decode_context // decode_rows)
            fixed_ns, growth_ns = self._mixers.decode_line(decode_rows, stretch)
            pass_ns += fixed_ns + growth_ns * decode_context / decode_rows
        if (engine := self._engine) and tokens > engine.graph_tokens:
            # The device cannot run ahead of the host, which launches its kernels one by one.
            launch_ns = engine.host_factor * engine.launch_us * 1e3
            pass_ns = max(pass_ns, self._passes.launches * launch_ns)
        return _whole(pass_ns * self._scale.prefill)

    def decode_ns(
        self, batch_size: int, context_tokens: int, group_tokens: int, draft_tokens: int = 1
    ) -> tuple[int, int]:
        """One step over this much context in all, and how much longer it takes for each further
        token in every request.

        It is exactly linear for `linear_steps`, so that n steps taken at once end when n single
        steps would. A speculative step drafts and verifies `draft_tokens` for each request;
        `group_tokens` then counts requests.
        """
        if self._watch:
            self._watch.see("decode_batch_size", batch_size)
            self._watch.see("decode_context", context_tokens)
        rows = batch_size or 1
        stretch = self._mixers.stretch_of(context_tokens // rows) if self.has_bends else 0
        shape = batch_size, group_tokens, stretch, draft_tokens
        step = self._decode_steps.get(shape)
        if step is None:
            step = self._decode_steps[shape] = self._decode_step(*shape)
        base_ns, growth_ns = step
        return base_ns + context_tokens * growth_ns // rows, growth_ns

    def linear_steps(self, batch_size: int, context_tokens: int) -> int:
        """By how many tokens every request can grow with `decode_ns` still on the same line."""
        mean_context, bends = context_tokens // (batch_size or 1), self._mixers.bends
        stretch = self._mixers.stretch_of(mean_context)
        return bends[stretch] - 1 - mean_context if stretch < len(bends) else _FOR_EVER

    def launch_ns(self, batch_size: int, prefill_tokens: int) -> int:
        """The host's work before a pass can start, if `has_launch_cost`."""
        fixed_us, request_us, token_us = self._launch_us
        return round((fixed_us + batch_size * request_us + prefill_tokens * token_us) * 1e3)

    def copy_ns(self, tokens: int) -> int:
        """Moving one request's KV and state between the device and the host, either way."""
        share = footprint_of(self._deployment.model, self._layout)
        size_bytes = tokens * share.kv_bytes_per_token + share.state_bytes_per_request
        size_bytes += min(tokens, share.window_tokens) * share.window_bytes_per_token
        return _COPY_LATENCY_NS + round(size_bytes / self._hardware.host_copy_gb_per_s)

    def notes(self) -> list[str]:
        """What was assumed, and where the answers so far went beyond what was calibrated."""
        if self._timing or not self._layout.replicas:
            return []
        return self._passes.notes + (self._watch.notes(self._layout.tp_size) if self._watch else [])

    def _prefill_pass_ns(self, tokens: int, sampled: int, group_tokens: int) -> float:
        if len(self._prefill_passes) >= _PASSES_KEPT:
            self._prefill_passes.clear()
        pass_ns = self._passes.total_ns(tokens, sampled, group_tokens, is_decode=False)
        self._prefill_passes[tokens, sampled, group_tokens] = pass_ns
        return pass_ns

    def _decode_step(
        self, batch_size: int, group_tokens: int, stretch: int, draft_tokens: int
    ) -> tuple[int, int]:
        scale = self._scale.decode
        if self._timing:
            return _whole(ns_from_ms(self._timing.decode_ms * scale)), 0
        passes, tokens = self._passes, batch_size * draft_tokens
        base_ns, growth_ns = self._mixers.decode_line(batch_size, stretch, draft_tokens)
        # If another DP-attention group prefills, all of them exchange tokens as a prefill does.
        is_decode = group_tokens <= self._layout.dp_size * max(2 * batch_size, _MOST_DECODE_ROWS)
        base_ns += passes.total_ns(tokens, tokens, group_tokens * draft_tokens, is_decode)
        if draft_tokens > 1:
            # The draft model is one more layer and the head. It runs once for each token that it
            # drafts, and once more over those that were accepted.
            layers = self._deployment.model.layers
            fixed_ns, token_ns = self._mixers.decode_line(batch_size, stretch)
            layer_ns = (fixed_ns + passes.layers_ns(batch_size, group_tokens, True)) / layers
            base_ns += draft_tokens * (layer_ns + passes.sampling_ns(batch_size))
            growth_ns += draft_tokens * token_ns / layers
        return _whole(base_ns * scale), round(growth_ns * scale)


def _whole(nanoseconds: float) -> int:
    return max(1, round(nanoseconds))
