"""Sums up a list of layers as the one shape that the engine works with."""

from collections import Counter
from math import ceil
from typing import Any

from msgspec.structs import replace

from pdsim.scenario.footprint import WHOLE, footprint_of
from pdsim.scenario.model import Experts, Model
from pdsim.scenario.models.keys import Config, Small
from pdsim.scenario.models.layers import BF16, Attention, Layer
from pdsim.scenario.models.quantization import parameters_by_precision

_UNSTATED_CONTEXT = 2048  # as in SGLang


def model_of(config: Config, name: str, stack: tuple[Layer, ...], kv_element_bytes: int) -> Model:
    hidden, attention = config.need("hidden_size"), _typical_attention(stack)
    heads = attention.heads if attention else config.size("num_attention_heads", Small) or 1
    mlp = next((layer.mlp for layer in stack if layer.mlp), None)
    precisions = parameters_by_precision(stack)
    bits = int(max(precisions, key=precisions.__getitem__, default=BF16).bits)
    layer_inputs = config.size("hidden_size_per_layer_input") * len(stack)
    model = Model(
        name=name,
        layers=len(stack),
        hidden_size=hidden,
        intermediate_size=mlp.intermediate_size
        if mlp
        else config.size("intermediate_size") or 4 * hidden,
        attention_heads=heads,
        kv_heads=attention.kv_heads if attention else 1,
        head_dim=attention.head_dim if attention else 1,
        vocab_size=config.need("vocab_size"),
        context_length=_context_length(config),
        kv_element_bytes=kv_element_bytes,
        weight_element_bytes=bits / 8 if bits % 8 else bits // 8,
        experts=_experts(stack),
        tied_embeddings=config.flag("tie_word_embeddings"),
        stack=stack,
        lookup_parameters=layer_inputs * config.size("vocab_size_per_layer_input"),
    )
    if attention and attention.latent_size:
        model = replace(
            model,
            mla_latent_size=attention.latent_size,
            mla_query_rank=config.size("q_lora_rank"),
            mla_rope_dim=attention.rope_dim,
            mla_value_dim=attention.value_dim,
        )
    mean_bytes = footprint_of(model, WHOLE).kv_bytes_per_token / (model.layers * model.kv_heads)
    if mean_bytes == model.kv_head_bytes:
        return model
    return replace(model, mean_kv_head_bytes=max(1, ceil(mean_bytes)))


def _typical_attention(stack: tuple[Layer, ...]) -> Attention | None:
    """The commonest of those whose KV grows, since that is what the engine moves."""
    counts = Counter(layer.attention for layer in stack if layer.attention)
    return max(counts, key=lambda each: (each.stride > 0, counts[each]), default=None)


def _experts(stack: tuple[Layer, ...]) -> Experts | None:
    mixtures = [layer.moe for layer in stack if layer.moe]
    if not mixtures:
        return None
    moe = mixtures[0]
    return Experts(
        layers=len(mixtures),
        routed=moe.routed,
        per_token=moe.per_token,
        intermediate_size=moe.expert.intermediate_size,
        shared_intermediate_size=moe.shared.intermediate_size if moe.shared else 0,
    )


def _context_length(config: Config) -> int:
    """A scaling that names the original length has already been applied to the stated one."""
    stated = config.size("max_position_embeddings") or _UNSTATED_CONTEXT
    scaling = config.get("rope_scaling", dict[str, Any]) or {}
    factor = scaling.get("factor")
    is_applied = "original_max_position_embeddings" in scaling or "llama3" in scaling.values()
    if is_applied or not isinstance(factor, int | float) or not 1 < factor <= 1024:
        return stated
    return int(stated * factor)
