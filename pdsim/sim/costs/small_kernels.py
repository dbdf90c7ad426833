"""How many kernels a layer launches, and what those between its matrix products move."""

from pdsim.scenario.footprint import LayerShare
from pdsim.sim.costs.rates import Rates

# Kernels, and how many more quantise their inputs. One with a long start-up counts as several.
_ATTENTION = 8, 2  # norm, two projections, rotation, storing KV, and attention as three
_LATENT_ATTENTION = 12, 4  # with more projections and norms, and the two absorbed products
_INDEXER = 10, 2
_RECURRENT = 16, 2  # convolution, gates, norms and the scan, in many small pieces
_MLP = 4, 2  # norm, two products, activation
_EXPERTS = 11, 2  # with the router, top-k, sorting and summing

_NORM_PASSES = 4  # a fused add and norm reads and writes both the states and the residual
_ACTIVATION_PASSES = 3


def kernel_count(share: LayerShare, rates: Rates) -> int:
    layer, parts = share.layer, []
    if attention := layer.attention:
        parts.append((_LATENT_ATTENTION if attention.latent_size else _ATTENTION, share.mixer))
        if attention.indexer:
            parts.append((_INDEXER, share.mixer))
    if layer.recurrent:
        parts.append((_RECURRENT, share.mixer))
    if layer.mlp:
        parts.append((_MLP, share.mlp))
    if layer.moe:
        parts.append((_EXPERTS, share.expert))
    return sum(plain + more * rates.quantises(weights) for (plain, more), weights in parts)


def activation_elements(share: LayerShare, hidden_size: int, dense_tp_size: int) -> float:
    """For one token. Every rank of a TP group normalises the whole hidden state."""
    layer = share.layer
    norms = bool(layer.attention or layer.recurrent) + bool(layer.mlp or layer.moe)
    columns = layer.mlp.intermediate_size / dense_tp_size if layer.mlp else 0
    return norms * _NORM_PASSES * hidden_size + _ACTIVATION_PASSES * columns
