"""One rank's weights: its slices of a checkpoint, or of seeded random tensors."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from pdsim.core.errors import InputError
from pdsim.scenario.model import Model
from pdsim.scenario.topology import Place, Shard
from pdsim_backends.executors.llama.config import LlamaConfig

_ALL = slice(None)
_EMBEDDING = "model.embed_tokens"

# A tensor's name, its whole shape, and the part of it that is wanted.
_Source = Callable[[str, tuple[int, ...], tuple[slice, ...]], torch.Tensor]


@dataclass(frozen=True)
class Share:
    """All that decides which slices a rank holds."""

    shard: Shard
    intermediate: range
    vocab: range

    @classmethod
    def of(cls, model: Model, place: Place) -> "Share":
        def part(size: int) -> range:
            rank, ranks = place.tp_rank, place.layout.tp_size
            return range(rank * size // ranks, (rank + 1) * size // ranks)

        # Attention groups sample different rows, so each of their ranks keeps the whole head.
        vocab = range(model.vocab_size) if place.layout.dp_size > 1 else part(model.vocab_size)
        return cls(place.shard, part(model.intermediate_size), vocab)


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: torch.Tensor
    qk_norm: torch.Tensor | None  # [2, head_dim]
    out: torch.Tensor
    mlp_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor


@dataclass(frozen=True)
class Head:
    norm: torch.Tensor
    vocab: torch.Tensor


@dataclass(frozen=True)
class Weights:
    embedding: torch.Tensor | None  # on the first stage
    layers: list[Layer]
    head: Head | None  # on the last


@functools.lru_cache(maxsize=1)  # ranks stay alive from one run to the next
def load_weights(model: Model, share: Share, dtype: torch.dtype, device: torch.device) -> Weights:
    config = LlamaConfig.of(model)
    source = _checkpoint(config.checkpoint) if config.checkpoint else _random(device)
    hidden, head_dim = model.hidden_size, model.head_dim

    def read(name: str, shape: tuple[int, ...], *part: slice) -> torch.Tensor:
        tensor = source(f"{name}.weight", shape, part or (_ALL,))
        return tensor.to(device, dtype, copy=True).contiguous()

    def span(units: range, width: int = 1) -> slice:
        return slice(units.start * width, units.stop * width)

    def layer(at: str) -> Layer:
        q_size, kv_size = model.attention_heads * head_dim, model.kv_heads * head_dim
        q, kv = span(share.shard.attention_heads, head_dim), span(share.shard.kv_heads, head_dim)
        mlp_size, mlp = model.intermediate_size, span(share.intermediate)
        qkv = [read(f"{at}.self_attn.q_proj", (q_size, hidden), q)]
        qkv += [read(f"{at}.self_attn.{x}_proj", (kv_size, hidden), kv) for x in "kv"]
        qk_norm = None
        if config.has_qk_norm:
            qk_norm = torch.stack([read(f"{at}.self_attn.{x}_norm", (head_dim,)) for x in "qk"])
        gate_up = [read(f"{at}.mlp.{x}_proj", (mlp_size, hidden), mlp) for x in ("gate", "up")]
        return Layer(
            attention_norm=read(f"{at}.input_layernorm", (hidden,)),
            qkv=torch.cat(qkv),
            qk_norm=qk_norm,
            out=read(f"{at}.self_attn.o_proj", (hidden, q_size), _ALL, q),
            mlp_norm=read(f"{at}.post_attention_layernorm", (hidden,)),
            gate_up=torch.cat(gate_up),
            down=read(f"{at}.mlp.down_proj", (hidden, mlp_size), _ALL, mlp),
        )

    layers, table = share.shard.layers, (model.vocab_size, hidden)
    embedding = read(_EMBEDDING, table) if layers.start == 0 else None
    head = None
    if layers.stop == model.layers:
        if model.tied_embeddings and embedding is not None:
            vocab = embedding[span(share.vocab)]
        else:
            name = _EMBEDDING if model.tied_embeddings else "lm_head"
            vocab = read(name, table, span(share.vocab))
        head = Head(read("model.norm", (hidden,)), vocab)
    return Weights(embedding, [layer(f"model.layers.{index}") for index in layers], head)


def _random(device: torch.device) -> _Source:
    """Each tensor is drawn whole from its name, so every layout computes the same model."""

    def draw(name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> torch.Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        mean, spread = (1, 0.1) if len(shape) == 1 else (0, shape[1] ** -0.5)
        return torch.empty(shape, device=device).normal_(mean, spread, generator=generator)[part]

    return draw


def _checkpoint(paths: tuple[Path, ...]) -> _Source:
    files: dict[str, Any] = {}
    for path in paths:
        try:
            file: Any = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path}: cannot read it ({error}); download it again") from error
        files |= dict.fromkeys(file.keys(), file)

    def read(name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> torch.Tensor:
        folder = paths[0].parent
        if name not in files:
            raise InputError(f"{folder}: no safetensors file holds {name}; download the rest")
        stored = files[name].get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise InputError(
                f"{folder}: {name} has shape {stored.get_shape()}, but config.json implies "
                f"{list(shape)}; use the config.json that came with these weights"
            )
        tensor: torch.Tensor = stored[part]
        return tensor

    return read
