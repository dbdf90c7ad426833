"""Names the keys that nothing read, unless they are known to change neither size nor cost."""

import re
from collections.abc import Iterable
from typing import Any

from pdsim.core.problems import BadKey, shorten
from pdsim.scenario.models.keys import SPELLINGS, Config

# Patterns for the names of keys: bookkeeping, sampling, training, and what is done to activations.
_HARMLESS_KEYS = r"""
^_ ^auto_map$ _version$ ^name_or_path$ label dtype$ ^use_cache$ ^output_ ^seed$
^return_ ^is_decoder$ ^cache_implementation$ ^pretraining_tp$ ^ep_size$ tokenizer_class
token_ids?$ token_index$ ^ignore_index$ ^unsloth ^use_flash ^attn_impl ^use_.*(kernels?|scan)$

^(max|min)_length$ ^top_[kp]$ ^(temperature|typical_p|do_sample)$ _penalty$ ^num_beam ^num_return
^task_specific ^summary_ ^num_logits_to_keep$

^gradient_check ^use_bfloat16$ drop init(ializer)?_ _init$ jitter loss _aux$ _coef$ _std(_dev)?$

eps(ilon)?$ bias norm rope rotary alibi ^position_embedding_type$ original_max_pos ^initial_context
_act$ ^activation swiglu _(alpha|beta|limit|lower_bound)(_factor)?$ softcap soft_cap clip ^mup_
multipliers?$ scal(e|ing|ar)(_|$) temperature fp32 float32 ^dim_model_base$ ^time_step_ _(min|max)$
scor(e|ing)_(func|type) topk_method use_grouped_topk ^route.*(func|score) ^moe_router_ _fn$
^(mamba_)?chunk_size parallel_(attn|residual) ^moe_shared_expert_overlap$ ^use_bidirectional
^qk_head_dim$ ^mla_use_nope$ ^kda_(layers|safe_gate)$ ^num_hash_layers$ (^|_)mtp(_|$) ^n_ctx$
^use_(moe|mixed_mlp_moe)$ ^multi_query_attention$ ^(vision|audio|image|video|mm)_
^architectures$ ^is_llama_config$ ^js_config$ ^gating$ head_wise_attn_gate
^yarn_ ^zero_centered$ ^attention_(type|method)$ ^att_impl ^zero_expert_type$
"""
_HARMLESS = re.compile("|".join(_HARMLESS_KEYS.split()))
_COUNTS_EXPERTS = re.compile(r"(^|_)(n|num)_.*experts?|experts?_(num|count)")
_OF_SOME_LAYERS = (
    "intermediate_size",
    "dense_intermediate_size",
    "head_dim",
    "qk_nope_head_dim",
    "num_key_value_heads",
    "use_sliding_window",
    "conv_L_cache",
)
_MOST_NAMED = 12


def is_harmless(key: str) -> bool:
    return bool(_HARMLESS.search(key.rpartition(".")[2]))


def check_unread(config: Config, has_experts: bool) -> None:
    unread = {
        key: value
        for key, value in config.given.items()
        if value and key not in config.used and not is_harmless(key) and not _is_restated(key)
    }
    for key, value in unread.items():
        if not has_experts and _COUNTS_EXPERTS.search(key) and _is_several(value):
            raise BadKey(
                tuple(key.split(".")),
                "the model seems to have experts, but pdsim does not know this key; give "
                "n_routed_experts, num_experts_per_tok and moe_intermediate_size beside `base`",
            )
    if unread:
        config.note(f"sizes and times leave out keys that pdsim did not use: {named(unread)}")


def _is_restated(key: str) -> bool:
    """Such a key goes unread only where no layer has that part, or each has a more exact key."""
    return any(key in SPELLINGS[name] for name in _OF_SOME_LAYERS)


def _is_several(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, int) and value > 1)


def named(keys: Iterable[str]) -> str:
    names = [shorten(key) for key in keys]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
