"""Batches of no request, for warming up."""

from torch import Tensor

from pdsim.core.batch import Batch, Row
from pdsim.core.pages import pages_for
from pdsim.core.request import Request
from pdsim.scenario.topology import Place
from pdsim_backends.executors import hidden_states
from pdsim_backends.executors.pool import PoolShape


def filler_batch(
    place: Place, pool: PoolShape, tokens: int, hidden: Tensor, rows: int = 1
) -> Batch:
    """Each row has `tokens`, and writes the pool's first pages. Stage 0 ignores `hidden`."""
    request = Request(0, ((0, tokens),), tokens, 1, 1)
    row = Row(0, request, ((0, pages_for(tokens, pool.page_size)),), 0, tokens, token=0)
    kind = place.role if tokens == 1 else "prefill"
    dp_tokens = (rows * tokens,) * place.layout.dp_size
    return Batch(
        kind, [row] * rows, dp_tokens, hidden_states.hold(hidden) if place.pp_rank else b""
    )
