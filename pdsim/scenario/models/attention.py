"""One layer's attention: its matrices, and its KV as SGLang lays it out."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pdsim.scenario.models.keys import Config, Size, Small
from pdsim.scenario.models.layers import Attention, Indexer, Matrix

_SPARSE = "sparse_attention_config."
_SLIDING_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
_INDEXED_RATIO = 4  # DeepSeek-V4 picks among these entries, and reads all of the coarser ones


class KVFormat(Struct, frozen=True):
    element_bytes: int
    is_auto: bool  # so a model that is served in a format of its own takes that


def attention_of(config: Config, kind: str, index: int, layers: int, kv: KVFormat) -> Attention:
    config = config.for_layer(index, _own_keys(config, kind))
    ratio = _compression(config, index, layers)
    if ratio is not None:
        return _compressed(config, ratio, kv)
    if config.size("kv_lora_rank") and config.flag("use_mla", True):
        attention = _latent(config, kv)
    else:
        owns_kv = index < layers - config.size("num_kv_shared_layers")
        attention = _grouped(config, kind, owns_kv, kv)
    if kind in ("sliding", "chunked"):
        window = config.need("sliding_window" if kind == "sliding" else "attention_chunk_size")
        if window < (config.size("max_position_embeddings") or window + 1):
            return replace(attention, window=window, stride=0, is_chunked=kind == "chunked")
    if config.size("index_topk"):
        return _with_indexer(attention, config, index, layers, kv)
    if config.flag(f"{_SPARSE}use_sparse_attention"):
        return _with_block_indexer(attention, config)
    return attention


def _own_keys(config: Config, kind: str) -> dict[str, Any]:
    """Sliding and full layers may each have a shape of their own."""
    sliding = {key: config.size(f"swa_{key}") for key in _SLIDING_KEYS}
    full = {
        "head_dim": config.size("global_head_dim"),
        "num_key_value_heads": config.size("num_global_key_value_heads"),
    }
    own = sliding if kind == "sliding" else full
    if heads := config.size("num_attention_heads_per_layer", Small):
        own["num_attention_heads"] = heads
    return {key: size for key, size in own.items() if size}


def _shape(config: Config) -> tuple[int, int, int]:
    hidden, heads = config.need("hidden_size"), config.need("num_attention_heads", Small)
    return hidden, heads, config.size("head_dim") or max(1, hidden // heads)


def _matrix(name: str, parameters: int, most_shards: int = 0) -> Matrix:
    return Matrix(f"self_attn.{name}", parameters, most_shards)


def _output(config: Config, values: int) -> list[Matrix]:
    parameters = values * config.need("hidden_size")
    gate = [_matrix("g_proj", parameters)] if config.flag("attn_output_gate") else []
    return [_matrix("o_proj", parameters), *gate]


def _grouped(config: Config, kind: str, owns_kv: bool, kv: KVFormat) -> Attention:
    hidden, heads, head_dim = _shape(config)
    kv_heads = config.size("num_key_value_heads") or heads
    if config.flag("multi_query") > config.flag("new_decoder_architecture"):
        kv_heads = 1
    if heads % kv_heads:
        problem = f"{kv_heads} KV heads do not divide {heads} attention heads"
        raise config.refusal("num_key_value_heads", problem)
    value_dim = config.size("v_head_dim") or head_dim
    matrices = [_matrix("q_proj", hidden * heads * head_dim), *_output(config, heads * value_dim)]
    if owns_kv:
        matrices.append(_matrix("k_proj", hidden * kv_heads * head_dim, kv_heads))
        if not (config.flag("attention_k_eq_v") and kind == "full"):  # V is cached all the same
            matrices.append(_matrix("v_proj", hidden * kv_heads * value_dim, kv_heads))
    return Attention(
        matrices=tuple(matrices),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=value_dim,
        entry_bytes=(head_dim + value_dim) * kv.element_bytes,
        owns_kv=owns_kv,
    )


def _queries(config: Config, width: int) -> list[Matrix]:
    hidden = config.need("hidden_size")
    if rank := config.size("q_lora_rank"):
        return [_matrix("q_a_proj", hidden * rank, 1), _matrix("q_b_proj", rank * width)]
    return [_matrix("q_proj", hidden * width)]


def _latent(config: Config, kv: KVFormat) -> Attention:
    hidden, heads, head_dim = _shape(config)
    rank, rope_dim = config.need("kv_lora_rank"), config.size("qk_rope_head_dim")
    plain_dim = config.size("qk_nope_head_dim") or head_dim
    value_dim = config.size("v_head_dim") or head_dim
    config.size("num_key_value_heads")  # the latent stands for them all
    return Attention(
        matrices=(
            *_queries(config, heads * (plain_dim + rope_dim)),
            _matrix("kv_a_proj_with_mqa", hidden * (rank + rope_dim), 1),
            _matrix("kv_b_proj", rank * heads * (plain_dim + value_dim)),
            *_output(config, heads * value_dim),
        ),
        heads=heads,
        kv_heads=1,
        head_dim=plain_dim + rope_dim,
        value_dim=value_dim,
        entry_bytes=(rank + rope_dim) * kv.element_bytes,
        latent_size=rank + rope_dim,
        rope_dim=rope_dim,
    )


def _fp8_bytes(elements: int) -> int:
    """With a 32-bit scale for every 128."""
    return elements + 4 * -(-elements // 128)


def _with_indexer(
    attention: Attention, config: Config, index: int, layers: int, kv: KVFormat
) -> Attention:
    """Sparse attention after DeepSeek-V3.2."""
    attention = replace(attention, top_k=config.need("index_topk"))
    rope_dim, latent_size = attention.rope_dim, attention.latent_size
    if latent_size and kv.element_bytes == 1:  # the part with the position stays in 16 bits
        entry_bytes = _fp8_bytes(latent_size - rope_dim) + 2 * rope_dim
        attention = replace(attention, entry_bytes=entry_bytes)
    heads, dim = config.need("index_n_heads"), config.need("index_head_dim")
    key_bytes = (_fp8_bytes(dim) if latent_size else 2 * dim) / (config.size("index_kpool") or 1)
    if _shares_its_choice(config, index, layers):
        return attention
    matrices = attention.matrices + _indexer_matrices(config, heads, dim, keys=dim)
    return replace(attention, matrices=matrices, indexer=Indexer(heads, dim, key_bytes))


def _indexer_matrices(config: Config, heads: int, dim: int, keys: int) -> tuple[Matrix, ...]:
    hidden = config.need("hidden_size")
    return (
        _matrix("indexer.wq_b", (config.size("q_lora_rank") or hidden) * heads * dim, 1),
        _matrix("indexer.wk", hidden * (keys + heads), 1),
    )


def _shares_its_choice(config: Config, index: int, layers: int) -> bool:
    kinds = config.listed("indexer_types", str, layers)
    pattern = config.listed("index_topk_pattern", str, layers)
    frequency, offset = config.size("index_topk_freq"), config.size("index_skip_topk_offset")
    if kinds or pattern:
        return (kinds or pattern)[index] in ("shared", "S")
    return max(index + 1 - (offset or 2), 0) % (frequency or 1) != 0


def _with_block_indexer(attention: Attention, config: Config) -> Attention:
    """Sparse attention after MiniMax-M3, which picks whole blocks."""
    if not config.size(f"{_SPARSE}sparse_attention_freq"):
        return attention
    heads = config.need(f"{_SPARSE}sparse_num_index_heads")
    dim, hidden = config.need(f"{_SPARSE}sparse_index_dim"), config.need("hidden_size")
    tensors = 1 if config.size(f"{_SPARSE}sparse_disable_index_value") else 2
    counts = ("sparse_topk_blocks", "sparse_init_block", "sparse_local_block")
    blocks = sum(config.size(_SPARSE + name) for name in counts)
    matrix = _matrix("index_qkv_proj", tensors * hidden * (heads + 1) * dim, heads)
    return replace(
        attention,
        matrices=(*attention.matrices, matrix),
        top_k=blocks * config.need(f"{_SPARSE}sparse_block_size"),
        indexer=Indexer(heads, dim, tensors * 2 * dim),
    )


def _compression(config: Config, index: int, layers: int) -> int | None:
    """None in a model that compresses nothing, and 0 in a layer that has only its window."""
    rates = config.get("compress_rates", dict[str, Size])
    if ratios := config.listed("compress_ratios", Size, layers):
        return int(ratios[index])
    if rates and (kinds := config.listed("layer_types", str, layers)):
        return int(rates.get(kinds[index], 0))
    return None


def _compressed(config: Config, ratio: int, kv: KVFormat) -> Attention:
    """After DeepSeek-V4: one entry is both key and value, for a token or for `ratio` of them."""
    hidden, heads, dim = _shape(config)
    rope_dim, groups = config.size("qk_rope_head_dim") or dim // 8, config.size("o_groups") or 1
    rank = config.need("o_lora_rank")
    config.size("num_key_value_heads")
    is_fp8 = kv.is_auto or kv.element_bytes == 1
    overlap = 2 if ratio == _INDEXED_RATIO else 1
    matrices = (
        *_queries(config, heads * dim),
        _matrix("kv_proj", hidden * dim, 1),
        _matrix("o_a_proj", heads * dim * rank),
        _matrix("o_b_proj", groups * rank * hidden),
        _matrix("compressor", 2 * overlap * dim * hidden if ratio else 0, 1),
    )
    attention = Attention(
        matrices=matrices,
        heads=heads,
        kv_heads=1,
        head_dim=dim,
        value_dim=dim,
        # In FP8 the part with the position stays in 16 bits, and 8 bytes hold the scales.
        entry_bytes=dim + rope_dim + 8 if is_fp8 else dim * kv.element_bytes,
        window=config.need("sliding_window"),
        stride=ratio,
    )
    if ratio != _INDEXED_RATIO:
        return attention
    index_heads, index_dim = config.size("index_n_heads"), config.size("index_head_dim")
    top_k = config.size("index_topk")
    if not (index_heads and index_dim and top_k):
        config.note("index_topk and its indexer are not given, so compressed layers read all KV")
        return attention
    return replace(
        attention,
        matrices=matrices + _indexer_matrices(config, index_heads, index_dim, 4 * index_dim),
        top_k=top_k,
        indexer=Indexer(index_heads, index_dim, _fp8_bytes(index_dim)),
    )
