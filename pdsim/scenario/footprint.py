"""How many parameters, and how many bytes of KV a token, one rank holds."""

from functools import lru_cache

from msgspec import Struct

from pdsim.scenario.model import Model
from pdsim.scenario.topology import Layout


class Footprint(Struct, frozen=True):
    """Of the fullest rank of a side. Norms and biases are too small to count."""

    layers: int
    expert_layers: float
    attention_parameters: float
    mlp_parameters: float  # dense layers and shared experts: what every token goes through
    routed_parameters: float
    head_parameters: float  # the output head, which is as large as the embedding
    weight_bytes: int
    kv_bytes_per_token: int


@lru_cache(maxsize=1024)
def footprint_of(model: Model, layout: Layout) -> Footprint:
    layers = -(-model.layers // layout.pp_size)
    kv_heads = max(1, model.kv_heads // layout.attn_tp_size)
    attention = layers * _attention_parameters(model, layout.attn_tp_size, kv_heads)

    per_mlp_column = 3 * model.hidden_size / layout.tp_size  # gate, up and down
    expert_layers = shared_columns = routed_columns = 0.0
    if experts := model.experts:
        expert_layers = layers * experts.layers / model.layers
        shared_columns = expert_layers * experts.shared_intermediate_size
        routed_columns = expert_layers * experts.routed * experts.intermediate_size
    mlp = per_mlp_column * ((layers - expert_layers) * model.intermediate_size + shared_columns)
    routed = per_mlp_column * routed_columns

    head = model.vocab_size * model.hidden_size / layout.tp_size
    tables = 1 if model.tied_embeddings or layout.pp_size > 1 else 2
    return Footprint(
        layers=layers,
        expert_layers=expert_layers,
        attention_parameters=attention,
        mlp_parameters=mlp,
        routed_parameters=routed,
        head_parameters=head,
        weight_bytes=round(
            (attention + mlp + routed) * model.weight_element_bytes
            + tables * head * model.activation_element_bytes
        ),
        kv_bytes_per_token=layers * kv_heads * model.kv_head_bytes,
    )


def _attention_parameters(model: Model, attn_tp_size: int, kv_heads: int) -> float:
    hidden, heads = model.hidden_size, model.attention_heads / attn_tp_size
    if not model.is_mla:
        return 2 * hidden * model.head_dim * (heads + kv_heads)
    replicated = hidden * (model.mla_query_rank + model.mla_latent_size)
    query = (model.mla_query_rank or hidden) * model.head_dim
    key_and_value = (model.mla_latent_size - model.mla_rope_dim) * (
        model.head_dim - model.mla_rope_dim + model.mla_value_dim
    )
    return replicated + heads * (query + key_and_value + model.mla_value_dim * hidden)
