"""What a `model_type` implies and its config.json leaves unsaid.

Most are the defaults of its configuration class, which transformers omits from a `text_config`.
`gated_mlp`, `every_layer`, `shortcut_moe` and `lightning_attention` are pdsim's own keys, for
what only the modelling code says.
"""

from typing import Any

_TIED = {"tie_word_embeddings": True}
_UNGATED = {"gated_mlp": False}
_LLAMA = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
_GEMMA = _TIED | {"head_dim": 256, "vocab_size": 256000, "max_position_embeddings": 8192}
_GEMMA_3 = _GEMMA | {
    "num_hidden_layers": 26,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}
_QWEN = {"use_sliding_window": False}
_QWEN_LINEAR = {"attn_output_gate": True, "full_attention_interval": 4}
_LIGHTNING = {"lightning_attention": True}
_MAMBA = _TIED | {"every_layer": "mamba", "num_attention_heads": 1}

# These need nothing but their keys.
_PLAIN = """
axk1 axk2 bailing_hybrid beam cwm deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dots3_note
exaone exaone4 exaone_moe flex_olmo flint glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt_oss
granite granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hy_v3
hyperclovax internlm3 iquestcoder kimi_k2 kimi_linear kolibri1 laguna mellum mimo_v2_flash
minimax_m2 minimax_m3 ministral3 mixtral nemotron-nas olmo olmo2 olmo3 olmo_hybrid olmoe phi3
phimoe sarvam_mla sarvam_moe seed_oss solar_open stablelm
"""

FAMILIES: dict[str, dict[str, Any]] = {
    **{name: {} for name in _PLAIN.split()},
    **dict.fromkeys(("apertus", "arcee", "gpt_neox", "gptj", "codegen", "jais2"), _UNGATED),
    **dict.fromkeys(("nanochat", "nemotron", "nemotron_h", "persimmon", "phi", "ergo"), _UNGATED),
    **dict.fromkeys(("bloom", "gpt2", "mpt", "opt", "starcoder2", "xglm"), _UNGATED | _TIED),
    **dict.fromkeys(("falcon", "gpt_bigcode"), _UNGATED | _TIED | {"multi_query": True}),
    **dict.fromkeys(("cohere", "ernie4_5", "minicpm3", "smollm3", "gemma4"), _TIED),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), _QWEN_LINEAR),
    **dict.fromkeys(("mamba", "falcon_mamba"), _MAMBA),
    **dict.fromkeys(("minimax", "minimax_m1", "minimax_text_01"), _LIGHTNING),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl"), _QWEN),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"), _QWEN),
    "afmoe": {"attn_output_gate": True},
    "bamba": {"attn_layer_indices": []},
    "bitnet": {"gated_mlp": True},
    "cohere2": _TIED | {"sliding_window_pattern": 4},
    "ernie4_5_moe": _TIED | {"moe_layer_start_index": 1},
    "falcon_h1": {"every_layer": "hybrid"},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3": _GEMMA_3,
    "jamba": {
        "attn_layer_period": 8,
        "attn_layer_offset": 4,
        "expert_layer_period": 2,
        "expert_layer_offset": 1,
    },
    "lfm2": _TIED,
    "lfm2_moe": _TIED,
    "llama": _LLAMA,
    "llama4": {"n_shared_experts": 1, "no_rope_layer_interval": 4},
    "longcat_flash": {"shortcut_moe": True},
    "mamba2": {"every_layer": "mamba"},
    "mistral": _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8},
}


def family_of_class(name: str) -> str:
    """For a config with no `model_type`: LongcatFlashForCausalLM is longcat_flash."""
    stem = name.partition("For")[0].lower()
    return next((family for family in FAMILIES if family.replace("_", "") == stem), stem)
