"""Batches of no request, for warming up."""

from pdsim.core.batch import Batch, Row
from pdsim.core.pages import pages_for
from pdsim.core.request import Request
from pdsim.scenario.topology import Place
from pdsim_backends.executors.pool import PoolShape


def filler_batch(
    place: Place, pool: PoolShape, tokens: int, hidden_bytes: int, rows: int = 1
) -> Batch:
    """`tokens` and `hidden_bytes` are for each row. All write the pool's first pages."""
    request = Request(0, ((0, tokens),), tokens, 1, 1)
    row = Row(0, request, ((0, pages_for(tokens, pool.page_size)),), 0, tokens, token=0)
    kind = place.role if tokens == 1 else "prefill"
    dp_tokens = (rows * tokens,) * place.layout.dp_size
    return Batch(kind, [row] * rows, dp_tokens, bytes(rows * hidden_bytes))
