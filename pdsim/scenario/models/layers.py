"""The parts that a layer is made of, at their size in the whole model."""

from typing import Literal

from msgspec import Struct

MatmulFormat = Literal["bf16", "fp8", "fp4"]


class Precision(Struct, frozen=True):
    name: str
    bits: float  # for each weight, with its share of the scales
    matmul: MatmulFormat = "bf16"  # what it is multiplied in, on a GPU that has that format


BF16 = Precision("bf16", 16)
FP8 = Precision("fp8", 8, "fp8")
NVFP4 = Precision("nvfp4", 4.5, "fp4")  # an 8-bit scale for 16 weights
MXFP4 = Precision("mxfp4", 4.25, "fp4")  # and for 32


class Matrix(Struct, frozen=True):
    """Norms, biases and convolutions are too small to count."""

    name: str  # within its layer, as checkpoints have it: self_attn.q_proj
    parameters: int
    most_shards: int = 0  # wider tensor parallelism makes copies; 0 for no limit
    precision: Precision = BF16


class Indexer(Struct, frozen=True):
    """Scores the whole context with small keys of its own, for sparse attention to pick from."""

    heads: int
    head_dim: int
    entry_bytes: float  # the same on every rank


class Attention(Struct, frozen=True, kw_only=True):
    """A query reads the last `window` tokens, and up to `top_k` of the entries kept for good.

    Full attention has a stride of 1 and no window. A sliding window has a stride of 0.
    """

    matrices: tuple[Matrix, ...]
    heads: int
    kv_heads: int  # 1 for a latent, which is the same on every rank
    head_dim: int  # of a query and a key
    value_dim: int
    entry_bytes: int  # the key and value of one token on one KV head
    latent_size: int = 0  # kv_lora_rank + qk_rope_head_dim
    rope_dim: int = 0  # the part of the latent that carries position
    window: int = 0
    is_chunked: bool = False  # the window starts afresh at each multiple of its length
    stride: int = 1  # tokens for each entry that is kept for good
    top_k: int = 0  # 0: all of them
    indexer: Indexer | None = None  # None beside `top_k`: it takes an earlier layer's choice
    owns_kv: bool = True  # otherwise it reads an earlier layer's

    @property
    def kind(self) -> str:
        if not self.stride:
            return "chunked attention" if self.is_chunked else "sliding-window attention"
        traits = {"compressed": self.stride > 1, "sparse": self.top_k, "latent": self.latent_size}
        return " ".join([name for name, has in traits.items() if has] or ["full"]) + " attention"


class Recurrent(Struct, frozen=True, kw_only=True):
    """A mixer that keeps a state of fixed size for each request, and no KV."""

    kind: Literal["linear attention", "Mamba", "convolution"]
    matrices: tuple[Matrix, ...]
    state_elements: int  # each of which every token updates and reads
    state_bytes: int  # with the convolution's last inputs


class Mlp(Struct, frozen=True, kw_only=True):
    matrices: tuple[Matrix, ...]
    intermediate_size: int


class Moe(Struct, frozen=True, kw_only=True):
    routed: int
    per_token: int
    expert: Mlp  # one of the routed ones
    token_size: int  # what is dispatched for a token: the hidden size, or a latent's
    router: tuple[Matrix, ...]  # with the projections into and out of that latent
    shared: Mlp | None = None
    groups: int = 1  # a token's experts lie in `groups_per_token` of this many equal groups
    groups_per_token: int = 1


class Layer(Struct, frozen=True, kw_only=True, cache_hash=True):
    """It may have any of these, or none."""

    attention: Attention | None = None
    recurrent: Recurrent | None = None
    mlp: Mlp | None = None
    moe: Moe | None = None

    @property
    def mixer_matrices(self) -> tuple[Matrix, ...]:
        mixers = (self.attention, self.recurrent)
        return tuple(matrix for mixer in mixers if mixer for matrix in mixer.matrices)

    @property
    def mlp_matrices(self) -> tuple[Matrix, ...]:
        """What every token goes through after the mixer: the MLP, router and shared experts."""
        matrices = self.mlp.matrices if self.mlp else ()
        if moe := self.moe:
            matrices += moe.router + (moe.shared.matrices if moe.shared else ())
        return matrices
