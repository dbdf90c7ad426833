"""Which mixer each layer has, and which layers have experts."""

from collections.abc import Callable, Iterable
from typing import Any

from pdsim.core.problems import shown
from pdsim.scenario.models.keys import Config, Size, Small

# `mlp` and `moe` are layers with no mixer, and `hybrid` has attention and Mamba side by side.
_KINDS = {
    "full": "full_attention attention indexed_attention deepseek_sparse_attention *",
    "sliding": "sliding_attention",
    "chunked": "chunked_attention",
    "compressed": "compressed_sparse_attention heavily_compressed_attention",
    "recurrent": "linear_attention mamba mamba2 conv M",
    "mlp": "mlp -",
    "moe": "moe E",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_HAS_EXPERTS = {"dense": False, "sparse": True, "moe": True, "hash_moe": True}


def layer_count(config: Config) -> int:
    named = config.get("layer_types", list[str]) or config.get("hybrid_override_pattern", str)
    if named and not config.size("num_hidden_layers", Small) and len(named) <= 4096:
        return len(named)
    count = config.need("num_hidden_layers", Small)
    # LongCat's `num_layers` counts pairs of layers that share one set of experts.
    is_in_pairs = config.flag("shortcut_moe") and not config.given.get("num_hidden_layers")
    return 2 * count if is_in_pairs else count


def mixer_kinds(config: Config, layers: int) -> list[str]:
    """Every way of saying it is read, since configs often have two. The most explicit wins."""
    ways = (_named, _with_recurrent_layers, _with_windows)
    return next(filter(None, [way(config, layers) for way in ways]), ["full"] * layers)


def has_one_part_a_layer(config: Config, kinds: list[str]) -> bool:
    """Whether a layer with a mixer has no MLP."""
    return bool({"mlp", "moe"} & set(kinds)) or config.get("every_layer", str) == "mamba"


def _named(config: Config, layers: int) -> list[str]:
    kinds: list[str] = []
    for key in ("hybrid_override_pattern", "layer_types"):
        names = config.listed(key, str, layers)
        kinds = [_kind(config, key, name, _KIND_OF) for name in names] or kinds
    every = config.get("every_layer", str)
    choices = {"mamba": "recurrent", "hybrid": "hybrid"}
    return [_kind(config, "every_layer", every, choices)] * layers if every else kinds


def _kind(config: Config, key: str, name: str, choices: dict[str, Any]) -> Any:
    if name not in choices:
        raise config.refusal(key, f"layers of the kind {shown(name)} are not modelled")
    return choices[name]


def _with_recurrent_layers(config: Config, layers: int) -> list[str]:
    flags = config.listed("attn_type_list", int, layers)
    listed = config.get("attn_layer_indices", list[Size])
    from_one = config.get("linear_attn_config.full_attn_layers", list[Size])
    interval = config.size("full_attention_interval")
    period, offset = config.size("attn_layer_period"), config.size("attn_layer_offset")
    if flags:
        listed = [index for index, flag in enumerate(flags) if flag]
    elif from_one is not None:
        listed = [number - 1 for number in from_one]
    elif listed is None and period:
        listed = range(offset, layers, period)
    elif listed is None and interval:
        listed = range(interval - 1, layers, interval)
    return [] if listed is None else _full_at(listed, layers, "recurrent")


def _with_windows(config: Config, layers: int) -> list[str]:
    flags = config.listed("hybrid_layer_pattern", int, layers)
    pattern = config.get("sliding_window_pattern", Size | str)
    first_sliding = config.size("max_window_layers")
    has_rope = config.listed("no_rope_layers", int, layers)
    interval, chunk = config.size("no_rope_layer_interval"), config.size("attention_chunk_size")
    windows = [config.for_layer(index, {}).size("sliding_window") for index in range(layers)]
    has_window = any(windows) and config.flag("use_sliding_window", True)

    def unless(is_local: Callable[[int], object], local: str = "sliding") -> list[str]:
        return [local if is_local(index) else "full" for index in range(layers)]

    if flags:
        return unless(flags.__getitem__)
    if has_window and isinstance(pattern, str) and pattern:  # LLLG
        return unless(lambda index: pattern[index % len(pattern)] == "L")
    if has_window and pattern:
        return unless(lambda index: (index + 1) % pattern)
    if has_window:
        return unless(lambda index: windows[index] and index >= first_sliding)
    if chunk and has_rope:
        return unless(has_rope.__getitem__, "chunked")
    if chunk:
        return unless(lambda index: not interval or (index + 1) % interval, "chunked")
    return []


def _full_at(indices: Iterable[int], layers: int, otherwise: str) -> list[str]:
    full = set(indices)
    return ["full" if index in full else otherwise for index in range(layers)]


def expert_layers(config: Config, layers: int) -> list[bool]:
    """Which layers have experts, if the model has any."""
    names = config.listed("mlp_layer_types", str, layers)
    listed = config.get("moe_layers", list[Size] | str)
    frequency = config.get("moe_layer_freq", Size | list[int])
    first, step = config.size("first_k_dense_replace"), config.size("decoder_sparse_step") or 1
    last = config.get("moe_layer_end_index", int)
    dense = set(config.get("mlp_only_layers", list[Size]) or ())
    period, offset = config.size("expert_layer_period"), config.size("expert_layer_offset")
    if config.flag("shortcut_moe"):
        period, offset = 2, 0
    if names:
        return [_kind(config, "mlp_layer_types", name, _HAS_EXPERTS) for name in names]
    if listed:
        numbers = listed.replace(",", " ").split() if isinstance(listed, str) else map(str, listed)
        chosen = set(numbers)
        return [str(index) in chosen for index in range(layers)]
    if isinstance(frequency, list) and frequency:
        return [bool(flag) for flag in config.listed("moe_layer_freq", int, layers)]
    return [
        first <= index <= (layers if last is None or last < 0 else last)
        and index not in dense
        and index % (frequency or 1) == 0
        and (index + 1) % step == 0
        and index % (period or 1) == offset
        for index in range(layers)
    ]
