"""The shape of a model, as far as serving it is concerned."""

from msgspec import Struct

from pdsim.scenario.models.layers import BF16, Layer, Precision


class Experts(Struct, frozen=True, kw_only=True):
    layers: int  # how many have experts
    routed: int
    per_token: int
    intermediate_size: int
    shared_intermediate_size: int = 0


class Model(Struct, frozen=True, kw_only=True, cache_hash=True):
    """Sizes and costs come from `stack`. The other fields sum it up as if its layers were alike.

    That is how the engine sees a model: it moves pages by layer and by KV head.
    """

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
    weight_element_bytes: float = 2  # of most weights, without their scales
    is_toy: bool = False
    path: str | None = None  # the folder of its config.json, if it came from one
    activation_element_bytes: int = 2
    mla_query_rank: int = 0  # q_lora_rank
    mla_rope_dim: int = 0  # the part of `head_dim` and of the latent that carries position
    mla_value_dim: int = 0
    experts: Experts | None = None
    tied_embeddings: bool = False
    stack: tuple[Layer, ...] = ()
    head_precision: Precision = BF16  # the embedding is never quantised
    lookup_parameters: int = 0  # tables besides the embedding, of which a token reads a few rows
    mean_kv_head_bytes: int = 0  # set where layers differ in their KV, or keep more than K and V
    notes: tuple[str, ...] = ()  # on how it was read

    @property
    def is_mla(self) -> bool:
        return self.mla_latent_size > 0

    @property
    def is_like_llama(self) -> bool:
        """Whether every layer is the same plain attention and gated MLP."""
        if len(set(self.stack)) != 1 or self.mean_kv_head_bytes:
            return False
        layer = self.stack[0]
        names = {
            matrix.name.partition(".")[2] for matrix in layer.mixer_matrices + layer.mlp_matrices
        }
        return names == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}

    @property
    def buffers_per_layer(self) -> int:
        return 1 if self.is_mla else 2

    @property
    def kv_head_bytes(self) -> int:
        """For one token, in one layer, on one head."""
        return (
            self.mean_kv_head_bytes
            or (self.mla_latent_size or 2 * self.head_dim) * self.kv_element_bytes
        )
