"""The weights, KV and state that one rank holds."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import ceil

from msgspec import Struct

from pdsim.scenario.model import Model
from pdsim.scenario.models.layers import Layer, MatmulFormat, Matrix
from pdsim.scenario.topology import Layout, shard_of

WHOLE = Layout(1, 1, 1, 1)


class Weights(Struct, frozen=True):
    """A rank's share of some matrices that are multiplied in the same format."""

    parameters: float
    size_bytes: float
    matmul: MatmulFormat


class LayerShare(Struct, frozen=True, kw_only=True):
    """A rank's share of one layer, of which it has `count` alike."""

    layer: Layer
    count: float
    mixer: tuple[Weights, ...]
    mlp: tuple[Weights, ...]  # dense, router and shared experts: what every token goes through
    expert: tuple[Weights, ...]  # of one routed expert
    experts: int  # how many of those it holds, with redundant copies
    heads: float
    entry_bytes: int  # one entry of KV, over the rank's KV heads
    state_elements: float
    state_bytes: float  # for each request

    @property
    def weight_bytes(self) -> float:
        return _bytes(self.mixer) + _bytes(self.mlp) + self.experts * _bytes(self.expert)

    @property
    def kv_bytes_per_token(self) -> float:
        """What grows without bound."""
        attention = self.layer.attention
        if not attention or not attention.stride:
            return 0
        index_bytes = attention.indexer.entry_bytes if attention.indexer else 0
        return (attention.owns_kv * self.entry_bytes + index_bytes) / attention.stride

    @property
    def window_bytes_per_token(self) -> int:
        attention = self.layer.attention
        return self.entry_bytes if attention and attention.window and attention.owns_kv else 0


class Footprint(Struct, frozen=True):
    """Bytes are those of a side's fullest rank, and the rest of an average pipeline stage."""

    layers: int
    expert_layers: float
    attention_parameters: float  # of every kind of mixer
    mlp_parameters: float
    routed_parameters: float
    head_parameters: float  # the output head, which is as large as the embedding
    weight_bytes: int
    kv_bytes_per_token: int  # of the layers whose KV grows without bound
    window_bytes_per_token: int = 0  # of those that keep only the last `window_tokens`
    window_tokens: int = 0
    state_bytes_per_request: int = 0
    shares: tuple[LayerShare, ...] = ()


@lru_cache(maxsize=1024)
def footprint_of(model: Model, layout: Layout) -> Footprint:
    layers = -(-model.layers // layout.pp_size)
    shares = {
        layer: _share_of(layer, count * layers / model.layers, layout)
        for layer, count in Counter(model.stack).items()
    }
    stages = [
        [shares[model.stack[index]] for index in shard_of(model, layout, stage, 0).layers]
        for stage in range(layout.pp_size)
    ]
    kinds = tuple(shares.values())
    kv_bytes = _fullest(stages, "kv_bytes_per_token")
    window_bytes = _fullest(stages, "window_bytes_per_token")
    if not kv_bytes:
        # With no full layer beside them, SGLang frees nothing that has left the window.
        kv_bytes, window_bytes = window_bytes, 0
    windows = (each.layer.attention.window for each in kinds if each.layer.attention)
    head = model.vocab_size * model.hidden_size / layout.dense_tp_size
    table_bytes = _table_bytes(model, layout, head)
    return Footprint(
        layers=layers,
        expert_layers=sum(each.count for each in kinds if each.layer.moe),
        attention_parameters=sum(each.count * _parameters(each.mixer) for each in kinds),
        mlp_parameters=sum(each.count * _parameters(each.mlp) for each in kinds),
        routed_parameters=sum(
            each.count * each.experts * _parameters(each.expert) for each in kinds
        ),
        head_parameters=head,
        weight_bytes=_fullest(stages, "weight_bytes") + round(table_bytes),
        kv_bytes_per_token=kv_bytes,
        window_bytes_per_token=window_bytes,
        window_tokens=max(windows) if window_bytes else 0,
        state_bytes_per_request=_fullest(stages, "state_bytes"),
        shares=kinds,
    )


@lru_cache(maxsize=256)
def adapter_bytes(model: Model, layout: Layout, rank: int) -> int:
    """One LoRA adapter on one GPU: two thin matrices for each of attention's and the dense MLP's.

    A matrix is taken to have the hidden size on one side.
    """
    hidden = model.hidden_size
    widths = sum(
        hidden + matrix.parameters / hidden
        for layer in model.stack
        for matrix in layer.mixer_matrices + layer.mlp_matrices
    )
    return ceil(widths * rank * model.activation_element_bytes / layout.world_size)


def parameters_of(model: Model) -> tuple[int, int]:
    """All of them, and those that one token goes through. Both count embedding and head."""
    whole = footprint_of(model, WHOLE)
    always = whole.attention_parameters + whole.mlp_parameters
    always += whole.head_parameters * (1 if model.tied_embeddings else 2)
    picked = sum(
        share.count * share.layer.moe.per_token * _parameters(share.expert)
        for share in whole.shares
        if share.layer.moe
    )
    return round(always + whole.routed_parameters + model.lookup_parameters), round(always + picked)


def _share_of(layer: Layer, count: float, layout: Layout) -> LayerShare:
    attention, recurrent, moe = layer.attention, layer.recurrent, layer.moe
    ranks = layout.attn_tp_size
    return LayerShare(
        layer=layer,
        count=count,
        mixer=_weights(layer.mixer_matrices, ranks),
        mlp=_weights(layer.mlp_matrices, layout.dense_tp_size),
        expert=_weights(moe.expert.matrices, layout.moe_tp_size) if moe else (),
        experts=ceil((moe.routed + layout.redundant_experts) / layout.ep_size) if moe else 0,
        heads=attention.heads / ranks if attention else 0,
        entry_bytes=max(1, attention.kv_heads // ranks) * attention.entry_bytes if attention else 0,
        state_elements=recurrent.state_elements / ranks if recurrent else 0,
        state_bytes=recurrent.state_bytes / ranks if recurrent else 0,
    )


def _weights(matrices: Iterable[Matrix], ranks: int) -> tuple[Weights, ...]:
    totals: dict[MatmulFormat, tuple[float, float]] = {}
    for matrix in matrices:
        held = matrix.parameters / min(ranks, matrix.most_shards or ranks)
        parameters, size_bytes = totals.get(matrix.precision.matmul, (0, 0))
        size_bytes += held * matrix.precision.bits / 8
        totals[matrix.precision.matmul] = parameters + held, size_bytes
    return tuple(Weights(*total, matmul) for matmul, total in totals.items())


def _table_bytes(model: Model, layout: Layout, head_parameters: float) -> float:
    lookups = model.lookup_parameters / layout.tp_size
    embedding_bytes = (head_parameters + lookups) * model.activation_element_bytes
    if model.tied_embeddings or layout.pp_size > 1:
        return embedding_bytes
    return embedding_bytes + head_parameters * model.head_precision.bits / 8


def _fullest(stages: Sequence[Sequence[LayerShare]], size: str) -> int:
    return ceil(max(sum(getattr(share, size) for share in stage) for stage in stages))


def _parameters(weights: Iterable[Weights]) -> float:
    return sum(each.parameters for each in weights)


def _bytes(weights: Iterable[Weights]) -> float:
    return sum(each.size_bytes for each in weights)
