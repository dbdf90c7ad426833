"""The shape of a model, as far as serving it is concerned."""

from msgspec import Struct


class Experts(Struct, frozen=True, kw_only=True):
    layers: int  # the others have a dense MLP
    routed: int
    per_token: int
    intermediate_size: int
    shared_intermediate_size: int = 0


class Model(Struct, frozen=True, kw_only=True):
    name: str
    layers: int
    hidden_size: int
    intermediate_size: int
    attention_heads: int
    kv_heads: int  # 1 under MLA, whose one latent is the same on every rank
    head_dim: int
    vocab_size: int
    context_length: int
    mla_latent_size: int = 0  # kv_lora_rank + qk_rope_head_dim; 0 without MLA
    kv_element_bytes: int = 2
    weight_element_bytes: int = 2
    is_toy: bool = False
    path: str | None = None  # the folder of its config.json, if it came from one
    activation_element_bytes: int = 2  # embeddings too, which are never quantised
    mla_query_rank: int = 0  # q_lora_rank
    mla_rope_dim: int = 0  # the part of `head_dim` and of the latent that carries position
    mla_value_dim: int = 0
    experts: Experts | None = None
    tied_embeddings: bool = False

    @property
    def is_mla(self) -> bool:
        return self.mla_latent_size > 0

    @property
    def buffers_per_layer(self) -> int:
        return 1 if self.is_mla else 2

    @property
    def kv_head_bytes(self) -> int:
        """For one token, in one layer, on one head."""
        return (self.mla_latent_size or 2 * self.head_dim) * self.kv_element_bytes
