"""The keys of a config.json that decide size or cost, and a reader that knows which it has used."""

from typing import Annotated, Any

from msgspec import Meta

from pdsim.core.problems import BadKey
from pdsim.scenario.convert import convert

Size = Annotated[int, Meta(ge=0, le=2**30)]
Small = Annotated[int, Meta(ge=0, le=4096)]
Factor = Annotated[float, Meta(ge=0, le=1024)]

# Each key, then its other spellings in the order in which they win. A dot goes into a section.
_KEYS = """
model_type  architectures  is_encoder_decoder
vocab_size|padded_vocab_size  tie_word_embeddings|tied_embeddings
num_hidden_layers|n_layer|n_layers|num_layers  hidden_size|n_embd|n_embed|d_model|dim
max_position_embeddings|n_positions|max_seq_len|seq_length|max_sequence_length|model_max_length
rope_scaling|rope_parameters  quantization_config|compression_config|quantization  expert_dtype
num_nextn_predict_layers|mtp_num_hidden_layers|num_mtp_modules|num_mtp_layers
hidden_size_per_layer_input  vocab_size_per_layer_input  per_layer_config  block_configs

layer_types|layers_block_type  hybrid_override_pattern  hybrid_layer_pattern  attn_type_list
full_attention_interval|layer_group_size  attn_layer_period  attn_layer_offset
attn_layer_indices|full_attn_idxs  linear_attn_config.full_attn_layers  every_layer
sliding_window_pattern|_sliding_window_pattern|global_attn_every_n_layers|global_attention_every_n_layers
sliding_window|sliding_window_size  use_sliding_window  max_window_layers
attention_chunk_size  no_rope_layers  no_rope_layer_interval

num_attention_heads_per_layer  num_attention_heads|n_head|n_heads|attention_heads|num_heads
num_key_value_heads|num_kv_heads|n_kv_heads|n_head_kv|multi_query_group_num|num_attention_groups|attn_config.kv_n_heads
head_dim|attention_head_dim|kv_channels  v_head_dim  multi_query  new_decoder_architecture
attn_output_gate|attention_output_gate|mla_use_output_gate|use_attention_gate  attention_k_eq_v
swa_num_attention_heads|attention_other_setting.num_attention_heads
swa_num_key_value_heads|attention_other_setting.num_attention_groups
swa_head_dim|attention_other_setting.head_dim  swa_v_head_dim
global_head_dim  num_global_key_value_heads  num_kv_shared_layers
use_mla  q_lora_rank  kv_lora_rank  qk_rope_head_dim  qk_nope_head_dim  o_lora_rank  o_groups
index_topk|indexer_budget
index_n_heads|index_num_heads|indexer_n_heads  index_head_dim|indexer_head_dim
index_kpool|indexer_compress_ratio  indexer_types  index_topk_pattern  index_topk_freq
index_skip_topk_offset  compress_ratios  compress_rates
sparse_attention_config.use_sparse_attention  sparse_attention_config.sparse_attention_freq
sparse_attention_config.sparse_block_size  sparse_attention_config.sparse_topk_blocks
sparse_attention_config.sparse_init_block  sparse_attention_config.sparse_local_block
sparse_attention_config.sparse_index_dim  sparse_attention_config.sparse_num_index_heads
sparse_attention_config.sparse_disable_index_value

mamba_d_state|ssm_state_size|state_size|mamba_state_dim  mamba_n_heads|mamba_num_heads
mamba_d_head|mamba_head_dim  mamba_n_groups|n_groups|mamba_num_groups  mamba_expand|expand
mamba_d_ssm  mamba_dt_rank|time_step_rank  mamba_ssm_dtype|mamba_ssm_cache_dtype
conv_kernel|mamba_d_conv|linear_conv_kernel_dim|linear_attn_config.short_conv_kernel_size|short_conv_kernel_size
linear_num_key_heads  linear_num_value_heads  linear_key_head_dim  linear_value_head_dim
linear_num_heads|linear_attn_config.num_heads  linear_head_dim|linear_attn_config.head_dim
linear_attn_config.use_full_rank_gate|no_kda_lora  conv_L_cache  lightning_attention

intermediate_size|ffn_hidden_size|n_inner|ffn_dim|hidden_dim|inter_dim|block_ff_dim|ffn_config.ffn_hidden_size
dense_intermediate_size|intermediate_size_mlp|first_dense_intermediate_size|prefix_dense_intermediate_size|mlp_only_intermediate_size
expansion_ratio  block_auto_adjust_ff_dim  block_multiple_of  block_ffn_dim_multiplier
gated_mlp  hidden_act|mlp_hidden_act|hidden_activation|activation_function  use_double_wide_mlp
n_routed_experts|num_experts|num_local_experts|moe_num_experts|ffn_config.moe_num_experts|moe.num_experts
num_experts_per_tok|num_experts_per_token|experts_per_token|top_k_experts|moe_k|moe_topk|moe_top_k|num_selected_experts|n_activated_experts|ffn_config.moe_top_k|moe.num_experts_per_tok
moe_intermediate_size|expert_intermediate_size|expert_ffn_hidden_size|moe_inter_dim|expert_hidden_dim|moe.expert_hidden_dim
n_shared_experts|num_shared_experts|moe_num_shared_experts|num_shared_expert|moe.num_shared_experts
shared_expert_intermediate_size|moe_shared_expert_intermediate_size|shared_intermediate_size|shared_experts_intermediate_size|share_expert_dim|share_expert_dims
moe_latent_size|routed_expert_hidden_size  zero_expert_num  enable_moe_block|residual_moe
n_group|num_expert_group|n_expert_groups|moe.num_expert_groups
topk_group|n_limited_groups|moe.num_expert_groups_per_tok
first_k_dense_replace|num_dense_layers|n_dense_layers|num_dense_blocks|moe_layer_start_index|moe_layer_num_skipped|moe.first_k_dense_replace
decoder_sparse_step|interleave_moe_layer_step|moe_layer_interval|moe.route_every_n
moe_layer_end_index  moe_layer_freq  mlp_layer_types  mlp_only_layers
moe_layers|moe_layer_list|moe_layers_enum
expert_layer_period  expert_layer_offset  shortcut_moe
"""
SPELLINGS = {names[0]: names for names in (entry.split("|") for entry in _KEYS.split())}
KNOWN_KEYS = tuple(dict.fromkeys(n.partition(".")[0] for ns in SPELLINGS.values() for n in ns))
_SECTIONS = {name.partition(".")[0] for ns in SPELLINGS.values() for name in ns if "." in name}


class Config:
    """A key that is absent or null takes its family's value, if there is one."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given: dict[str, Any] = {}
        for name, value in given.items():
            if name in _SECTIONS and isinstance(value, dict):
                self.given |= {f"{name}.{inner}": item for inner, item in value.items()}
            else:
                self.given[name] = value
        self.implied: dict[str, Any] = {}
        self.used: set[str] = set()
        self.notes: dict[str, None] = {}
        self._own: dict[str, Any] = {}
        self._layer = 0

    def for_layer(self, index: int, own: dict[str, Any]) -> "Config":
        """As one layer sees it: with its own keys on top, and its own item of each list."""
        view = Config({})
        vars(view).update(vars(self), _layer=index, _own=self._own | own)
        return view

    def note(self, text: str) -> None:
        self.notes[text] = None

    def get(self, key: str, kind: Any) -> Any:
        name, value = self._find(key)
        return None if value is None else convert(value, kind, tuple(name.split(".")))

    def size(self, key: str, kind: Any = Size) -> int:
        """0 if it is not given."""
        name, value = self._find(key)
        if isinstance(value, list) and value:
            value = self.listed(key, Any, self._layer + 1)[self._layer]
        return 0 if value is None else int(convert(value, kind, tuple(name.split("."))))

    def need(self, key: str, kind: Any = Size) -> int:
        if size := self.size(key, kind):
            return size
        if self._find(key)[1] is None:
            raise BadKey((), f"needs the key {key}, which takes a whole number from 1")
        raise self.refusal(key, "expected a whole number from 1, not 0")

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, bool | int)
        return default if value is None else bool(value)

    def listed(self, key: str, kind: Any, layers: int) -> list[Any]:
        """An item for each layer, or none. Items past the last layer are for draft layers."""
        items = list(self.get(key, list[kind] | str if kind is str else list[kind]) or ())
        if 0 < len(items) < layers:
            raise self.refusal(key, f"has {len(items)} items, fewer than the model has layers")
        return items[:layers]

    def refusal(self, key: str, problem: str) -> BadKey:
        return BadKey(tuple(self._find(key)[0].split(".")), problem)

    def _find(self, key: str) -> tuple[str, Any]:
        names = SPELLINGS[key]
        self.used.update(names)
        for values in (self._own, self.given, self.implied):
            for name in names:
                if values.get(name) is not None:
                    return name, values[name]
        return key, None
