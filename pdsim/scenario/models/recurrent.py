"""One layer's Mamba, linear attention or convolution: its matrices, and a request's state."""

from typing import Literal

from pdsim.scenario.models.keys import Config, Factor, Small
from pdsim.scenario.models.layers import Matrix, Recurrent

_STATE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_INPUT_BYTES = 2  # of what a convolution keeps


def recurrent_of(config: Config) -> Recurrent:
    """`layer_types` calls them all linear attention, so the other keys tell which it is."""
    hidden = config.need("hidden_size")
    if config.size("mamba_d_state"):
        return _mamba(config, hidden)
    if config.size("linear_num_value_heads"):
        return _gated_delta_net(config, hidden)
    if config.size("linear_num_heads"):
        return _kimi_delta_attention(config, hidden)
    if length := config.size("conv_L_cache"):
        sizes = {"conv.in_proj": 3 * hidden * hidden, "conv.out_proj": hidden * hidden}
        return _mixer(config, "convolution", sizes, state=0, convolved=hidden, kernel=length)
    heads = config.need("num_attention_heads", Small)
    dim = config.size("head_dim") or max(1, hidden // heads)
    if not config.flag("lightning_attention"):
        config.note(
            "no key gives the shape of its linear-attention layers, so they are taken to have "
            f"{heads} heads of {dim}, as its attention has"
        )
    names = ("q_proj", "k_proj", "v_proj", "output_gate", "out_proj")
    sizes = {f"self_attn.{name}": hidden * heads * dim for name in names}
    return _mixer(config, "linear attention", sizes, state=heads * dim * dim, convolved=0)


def _mamba(config: Config, hidden: int) -> Recurrent:
    state_size, groups = config.need("mamba_d_state"), config.size("mamba_n_groups")
    heads, head_dim = config.size("mamba_n_heads"), config.get("mamba_d_head", Small | str)
    expanded = int((config.get("mamba_expand", Factor) or 2) * hidden)
    by_heads = heads * head_dim if isinstance(head_dim, int) else 0  # it may be "auto"
    inner = config.size("mamba_d_ssm") or by_heads or expanded
    rank = config.get("mamba_dt_rank", Small | str)
    if heads or groups:  # Mamba-2 projects B, C and the time step from the layer's input
        convolved = inner + 2 * (groups or 1) * state_size
        sizes = {"mamba.in_proj": hidden * (inner + convolved + heads)}
    else:
        rank, convolved = rank if isinstance(rank, int) else -(-hidden // 16), inner
        sizes = {
            "mamba.in_proj": 2 * hidden * inner,
            "mamba.x_proj": inner * (rank + 2 * state_size),
            "mamba.dt_proj": rank * inner,
        }
    sizes["mamba.out_proj"] = inner * hidden
    return _mixer(config, "Mamba", sizes, inner * state_size, convolved)


def _gated_delta_net(config: Config, hidden: int) -> Recurrent:
    heads, key_dim = config.need("linear_num_value_heads"), config.need("linear_key_head_dim")
    keys = config.need("linear_num_key_heads") * key_dim
    values = heads * config.need("linear_value_head_dim")
    widths = {"in_proj_qkv": 2 * keys + values, "in_proj_z": values, "out_proj": values}
    widths |= {"in_proj_a": heads, "in_proj_b": heads}
    sizes = {f"linear_attn.{name}": hidden * width for name, width in widths.items()}
    return _mixer(config, "linear attention", sizes, values * key_dim, 2 * keys + values)


def _kimi_delta_attention(config: Config, hidden: int) -> Recurrent:
    heads, dim = config.need("linear_num_heads"), config.need("linear_head_dim")
    full, low_rank = hidden * heads * dim, dim * (hidden + heads * dim)
    sizes = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), full)
    sizes["g_proj"] = full if config.flag("linear_attn_config.use_full_rank_gate") else low_rank
    sizes |= {"f_b_proj": low_rank, "b_proj": hidden * heads}
    sizes = {f"self_attn.{name}": size for name, size in sizes.items()}
    return _mixer(config, "linear attention", sizes, heads * dim * dim, 3 * heads * dim)


def _mixer(
    config: Config,
    kind: Literal["linear attention", "Mamba", "convolution"],
    sizes: dict[str, int],
    state: int,
    convolved: int,
    kernel: int = 0,
) -> Recurrent:
    dtype = config.get("mamba_ssm_dtype", Literal["float32", "bfloat16", "float16"]) or "float32"
    inputs = convolved * ((kernel or config.size("conv_kernel") or 4) - 1)
    return Recurrent(
        kind=kind,
        matrices=tuple(Matrix(name, size) for name, size in sizes.items()),
        state_elements=state,
        state_bytes=state * _STATE_BYTES[dtype] + inputs * _INPUT_BYTES,
    )
