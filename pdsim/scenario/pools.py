"""How a rank's free memory is divided between KV, sliding windows and per-request state."""

from functools import lru_cache

from msgspec import Struct

from pdsim.core.keys import Role
from pdsim.core.limits import MAX_TOKENS
from pdsim.scenario.footprint import WHOLE, Footprint, footprint_of
from pdsim.scenario.model import Model
from pdsim.scenario.schema import Scenario
from pdsim.scenario.topology import Layout

# SGLang's defaults for --swa-full-tokens-ratio and --mamba-full-memory-ratio.
_WINDOW_TO_KV_TOKENS = 0.8
_WINDOW_TO_COMPRESSED_KV_TOKENS = 0.1
_STATE_TO_KV_BYTES = 0.9
_CHUNKS_IN_FLIGHT = 2


class Pools(Struct, frozen=True):
    """Of one rank. A pool that the model has no use for is 0."""

    kv_tokens: int
    window_tokens: int = 0
    state_slots: int = 0  # a request takes one


def divide(scenario: Scenario, role: Role, model: Model, layout: Layout, free_bytes: int) -> Pools:
    """By SGLang's ratios, but windows and state get no more than the running requests can use."""
    footprint, limit = footprint_of(model, layout), scenario.side(role).max_running_requests
    requests = max(1, limit // layout.dp_size) if limit else MAX_TOKENS
    slots = window_tokens = 0
    if footprint.state_bytes_per_request:
        share = _STATE_TO_KV_BYTES / (1 + _STATE_TO_KV_BYTES) if footprint.kv_bytes_per_token else 1
        slots = min(requests, max(1, int(free_bytes * share) // footprint.state_bytes_per_request))
        free_bytes -= slots * footprint.state_bytes_per_request
    if not footprint.kv_bytes_per_token:
        return Pools(min(MAX_TOKENS, (slots or requests) * model.context_length), 0, slots)
    if footprint.window_bytes_per_token:
        ratio = _window_ratio(footprint)
        token_bytes = footprint.kv_bytes_per_token + ratio * footprint.window_bytes_per_token
        needed = requests * (footprint.window_tokens + 2 * scenario.page_size)
        if role == "prefill" or scenario.colocated:
            chunk = scenario.prefill.chunked_prefill_size
            needed += _CHUNKS_IN_FLIGHT * (chunk if chunk > 0 else model.context_length)
        window_tokens = min(needed, int(ratio * free_bytes / token_bytes))
        free_bytes -= window_tokens * footprint.window_bytes_per_token
    return Pools(free_bytes // footprint.kv_bytes_per_token, window_tokens, slots)


def _window_ratio(footprint: Footprint) -> float:
    attentions = (share.layer.attention for share in footprint.shares)
    is_compressed = any(attention and attention.stride > 1 for attention in attentions)
    return _WINDOW_TO_COMPRESSED_KV_TOKENS if is_compressed else _WINDOW_TO_KV_TOKENS


@lru_cache(maxsize=256)
def pool_notes(model: Model) -> tuple[str, ...]:
    """How the engine's one pool stands in for those that the model needs."""
    whole, notes = footprint_of(model, WHOLE), []
    attentions = [layer.attention for layer in model.stack if layer.attention]
    windows = sum(1 for attention in attentions if attention.window)
    if whole.window_tokens:
        size_mb = whole.window_tokens * whole.window_bytes_per_token / 1e6
        notes.append(
            f"{windows} of {model.layers} layers keep a window of {whole.window_tokens:,} tokens, "
            f"up to {size_mb:,.1f} MB a request. Memory is set aside for that, but the simulated "
            "pool holds only the KV that grows: windows never run out, and are not transferred"
        )
    elif windows:
        notes.append("all layers have a window, but every token's KV is kept and sent")
    if whole.state_bytes_per_request:
        states = sum(1 for layer in model.stack if layer.recurrent)
        size_mb = whole.state_bytes_per_request / 1e6
        notes.append(
            f"{states} of {model.layers} layers keep a state, {size_mb:,.1f} MB a request. Memory "
            "is set aside for that and limits the running requests, but state is not transferred, "
            "and a cached prefix needs none"
        )
    return tuple(f"model: {note}" for note in notes)
