"""How a rank's free memory is divided between KV, sliding windows and per-request state."""

from collections.abc import Container
from functools import lru_cache
from math import ceil

from msgspec import Struct

from pdsim.core.keys import Role
from pdsim.core.limits import MAX_TOKENS
from pdsim.scenario.features import Feature
from pdsim.scenario.footprint import WHOLE, Footprint, footprint_of
from pdsim.scenario.model import Model
from pdsim.scenario.page_space import PageSpace
from pdsim.scenario.schema import Scenario
from pdsim.scenario.topology import Layout

# SGLang's defaults for --swa-full-tokens-ratio and --mamba-full-memory-ratio.
_WINDOW_TO_KV_TOKENS = 0.8
_WINDOW_TO_COMPRESSED_KV_TOKENS = 0.1
_STATE_TO_KV_BYTES = 0.9
_CHUNKS_IN_FLIGHT = 2
_TOY_WINDOW_TOKENS = 32_768
_TOY_STATE_SLOTS = 256


class Pools(Struct, frozen=True):
    """Of one rank. A pool that the model has no use for is 0."""

    kv_tokens: int
    window_tokens: int = 0
    state_slots: int = 0  # a request takes one


def divide(scenario: Scenario, role: Role, model: Model, layout: Layout, free_bytes: int) -> Pools:
    """By SGLang's ratios, but windows and state get no more than the running requests can use."""
    footprint, side = footprint_of(model, layout), scenario.side(role)
    limit, kv_bytes = side.max_running_requests, footprint.kv_bytes_per_token
    if scenario.speculative:
        kv_bytes += draft_bytes_per_token(model, layout)
    requests = max(1, limit // layout.dp_size) if limit else MAX_TOKENS
    slots = window_tokens = 0
    if footprint.state_bytes_per_request:
        share = _STATE_TO_KV_BYTES / (1 + _STATE_TO_KV_BYTES) if footprint.kv_bytes_per_token else 1
        slots = min(requests, max(1, int(free_bytes * share) // footprint.state_bytes_per_request))
        most = max(1, (free_bytes - 1) // footprint.state_bytes_per_request)
        slots = min(side.max_mamba_cache_size or slots, most)
        free_bytes -= slots * footprint.state_bytes_per_request
    if not footprint.kv_bytes_per_token:
        return Pools(min(MAX_TOKENS, (slots or requests) * model.context_length), 0, slots)
    if footprint.window_bytes_per_token:
        ratio = side.swa_full_tokens_ratio or _window_ratio(footprint)
        token_bytes = kv_bytes + ratio * footprint.window_bytes_per_token
        drafts = scenario.speculative.num_draft_tokens if scenario.speculative else 0
        needed = requests * (footprint.window_tokens + drafts + 2 * scenario.page_size)
        if role == "prefill" or scenario.colocated:
            chunk = scenario.prefill.chunked_prefill_size
            needed += _CHUNKS_IN_FLIGHT * (chunk if chunk > 0 else model.context_length)
        window_tokens = min(needed, int(ratio * free_bytes / token_bytes))
        most = free_bytes // footprint.window_bytes_per_token
        window_tokens = min(side.max_window_tokens or window_tokens, most)
        free_bytes -= window_tokens * footprint.window_bytes_per_token
    return Pools(free_bytes // kv_bytes, window_tokens, slots)


def toy_pools(scenario: Scenario, role: Role, model: Model, kv_tokens: int) -> Pools:
    """Its other pools are roomy unless they are given a size."""
    side, footprint = scenario.side(role), footprint_of(model, WHOLE)
    window_tokens = round((side.swa_full_tokens_ratio or 0) * kv_tokens) or _TOY_WINDOW_TOKENS
    return Pools(
        kv_tokens,
        (side.max_window_tokens or window_tokens) * bool(footprint.window_tokens),
        (side.max_mamba_cache_size or _TOY_STATE_SLOTS) * bool(footprint.state_bytes_per_request),
    )


def draft_bytes_per_token(model: Model, layout: Layout) -> int:
    """The draft model is one more layer, like the one that keeps most."""
    shares = footprint_of(model, layout).shares
    return ceil(max(each.kv_bytes_per_token or each.window_bytes_per_token for each in shares))


def draft_weight_bytes(model: Model, layout: Layout) -> int:
    return ceil(max(each.weight_bytes for each in footprint_of(model, layout).shares))


def page_space(
    scenario: Scenario, role: Role, model: Model, pools: Pools, features: Container[Feature]
) -> PageSpace | None:
    size, layout = scenario.page_size, Layout.of(scenario.side(role))
    pages, footprint = pools.kv_tokens // size, footprint_of(model, layout)
    drafts = "speculation" in features
    windows = pools.window_tokens // size * ("window" in features)
    states = pools.state_slots * ("state" in features)
    has_host = "host_tier" in features and (role == "prefill" or scenario.colocated)
    host = ceil(pages * scenario.prefill.hicache_ratio) * has_host
    if not (drafts or windows or states or host):
        return None
    kv_bytes, draft_bytes = footprint.kv_bytes_per_token, draft_bytes_per_token(model, layout)
    return PageSpace.of(
        (pages, size * kv_bytes),
        (pages * drafts, size * draft_bytes),
        (windows, size * footprint.window_bytes_per_token),
        (states, footprint.state_bytes_per_request),
        (host, size * kv_bytes),
        (host * drafts, size * draft_bytes),
    )


def _window_ratio(footprint: Footprint) -> float:
    attentions = (share.layer.attention for share in footprint.shares)
    is_compressed = any(attention and attention.stride > 1 for attention in attentions)
    return _WINDOW_TO_COMPRESSED_KV_TOKENS if is_compressed else _WINDOW_TO_KV_TOKENS


@lru_cache(maxsize=256)
def pool_notes(model: Model, has_one_pool: bool = False) -> tuple[str, ...]:
    """What the scheduler's pools leave out of those that the model needs."""
    whole, notes = footprint_of(model, WHOLE), []
    attentions = [layer.attention for layer in model.stack if layer.attention]
    windows = sum(1 for attention in attentions if attention.window)
    if whole.window_tokens and has_one_pool:
        size_mb = whole.window_tokens * whole.window_bytes_per_token / 1e6
        notes.append(
            f"{windows} of {model.layers} layers keep a window of {whole.window_tokens:,} tokens, "
            f"up to {size_mb:,.1f} MB a request. Memory is set aside for that, but the simulated "
            "pool holds only the KV that grows: windows never run out, and are not transferred"
        )
    elif windows and not whole.window_tokens:
        notes.append("all layers have a window, but every token's KV is kept and sent")
    if whole.state_bytes_per_request and has_one_pool:
        states = sum(1 for layer in model.stack if layer.recurrent)
        size_mb = whole.state_bytes_per_request / 1e6
        notes.append(
            f"{states} of {model.layers} layers keep a state, {size_mb:,.1f} MB a request. Memory "
            "is set aside for that and limits the running requests, but state is not transferred, "
            "and a cached prefix needs none"
        )
    return tuple(f"model: {note}" for note in notes)
