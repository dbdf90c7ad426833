"""Builds the list of layers that a config describes."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pdsim.scenario.convert import convert
from pdsim.scenario.models.attention import KVFormat, attention_of
from pdsim.scenario.models.keys import KNOWN_KEYS, Config, Factor, Size, Small
from pdsim.scenario.models.layers import Layer, Matrix, Mlp, Recurrent
from pdsim.scenario.models.mlp import dense_mlp_of, gated_width, moe_of
from pdsim.scenario.models.plan import expert_layers, has_one_part_a_layer, layer_count, mixer_kinds
from pdsim.scenario.models.recurrent import recurrent_of


class _Part(Struct):
    no_op: bool = False
    replace_with_linear: bool = False
    n_heads_in_group: Small | None = None
    window_length: Size | None = None
    ffn_mult: Factor | None = None
    intermediate_size: Size | None = None
    num_key_value_heads: Size | None = None
    moe: None = None  # these two are refused
    mamba: None = None


class _Block(Struct):
    """An item of `block_configs`, in which an architecture search has shaped each layer."""

    attention: _Part
    ffn: _Part


def stack_of(config: Config, kv: KVFormat) -> tuple[Layer, ...]:
    count = layer_count(config)
    kinds = mixer_kinds(config, count)
    has_experts = expert_layers(config, count)
    if config.size("n_routed_experts") < 2:
        config.size("num_experts_per_tok")
        has_experts = [False] * count
    is_one_part = has_one_part_a_layer(config, kinds)
    own_keys = _per_layer_keys(config, count)
    first_borrower = count - config.size("num_kv_shared_layers")
    layers = []
    for index, kind in enumerate(kinds):
        keys = own_keys.get(index, {})
        own = config.for_layer(index, keys)
        if "ffn" in keys:
            block = convert(keys, _Block, ("block_configs", index))
            layers.append(_searched_layer(own, block, index, count, kv))
            continue
        if keys.get("sliding_window") and kind == "full":
            kind = "sliding"
        is_moe = kind == "moe" if is_one_part else has_experts[index]
        beside_experts = own.flag("enable_moe_block") or own.flag("shortcut_moe")
        is_dense = kind == "mlp" if is_one_part else not is_moe or beside_experts
        attends = kind not in ("recurrent", "mlp", "moe")
        widening = 2 if own.flag("use_double_wide_mlp") and index >= first_borrower else 1
        layers.append(
            Layer(
                attention=attention_of(own, kind, index, count, kv) if attends else None,
                recurrent=recurrent_of(own) if kind in ("recurrent", "hybrid") else None,
                mlp=_with_layer_input(dense_mlp_of(own, widening), own) if is_dense else None,
                moe=moe_of(own) if is_moe else None,
            )
        )
    return tuple(layers)


def _per_layer_keys(config: Config, count: int) -> dict[int, dict[str, Any]]:
    numbered = config.get("per_layer_config", dict[str, dict[str, Any]]) or {}
    if not all(number.isdecimal() and len(number) < 9 for number in numbered):
        raise config.refusal("per_layer_config", "its keys must be the numbers of layers")
    blocks = config.listed("block_configs", dict[str, Any], count)
    for section, items in (("per_layer_config", numbered.values()), ("block_configs", blocks)):
        for keys in items:
            config.given |= {f"{section}.{key}": value for key, value in _unknown(keys)}
    return dict(enumerate(blocks)) | {int(number): keys for number, keys in numbered.items()}


def _unknown(keys: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """For the note on what was not read."""
    for key, value in keys.items():
        if key in _Block.__struct_fields__ and isinstance(value, dict):
            yield from _unknown(value)
        elif value and key not in KNOWN_KEYS and key not in _Part.__struct_fields__:
            yield key, value


def _with_layer_input(mlp: Mlp, config: Config) -> Mlp:
    """Gemma's small models mix an embedding of their own into each layer."""
    size = config.size("hidden_size_per_layer_input")
    if not size:
        return mlp
    matrix = Matrix("per_layer_projection", 3 * size * config.need("hidden_size"), most_shards=1)
    return replace(mlp, matrices=(*mlp.matrices, matrix))


def _searched_layer(config: Config, block: _Block, index: int, count: int, kv: KVFormat) -> Layer:
    hidden, mixer, ffn = config.need("hidden_size"), block.attention, block.ffn
    heads, group = config.need("num_attention_heads", Small), mixer.n_heads_in_group
    own = config.for_layer(
        index,
        {
            "num_key_value_heads": heads // group if group else mixer.num_key_value_heads,
            "sliding_window": mixer.window_length,
            "intermediate_size": ffn.intermediate_size
            or gated_width((ffn.ffn_mult or 0) * hidden, 256)
            or None,
        },
    )
    layer = Layer()
    if mixer.replace_with_linear:
        linear = (Matrix("self_attn.linear_attn", hidden * hidden),)
        recurrent = Recurrent(kind="convolution", matrices=linear, state_elements=0, state_bytes=0)
        layer = Layer(recurrent=recurrent)
    elif not mixer.no_op:
        kind = "sliding" if mixer.window_length else "full"
        layer = Layer(attention=attention_of(own, kind, index, count, kv))
    if ffn.replace_with_linear:
        linear = (Matrix("mlp.linear_mlp", hidden * hidden),)
        return replace(layer, mlp=Mlp(matrices=linear, intermediate_size=hidden))
    return layer if ffn.no_op else replace(layer, mlp=dense_mlp_of(own))
