"""Synthetic batches of a given shape, and how long an executor takes over them."""

import time
from collections.abc import Sequence

import torch

from pdsim.core.batch import Batch, Row
from pdsim.core.pages import pages_for
from pdsim.core.request import Request
from pdsim_backends.executors.pool import KVPool
from pdsim_backends.executors.stream import StreamExecutor


def fill_with_noise(pool: KVPool) -> None:
    """A GPU draws less power on zeros, and so runs faster than it would on real KV."""
    for layer in pool.kv:
        layer.normal_()
    if pool.kv.is_cuda:
        torch.cuda.synchronize(pool.device)


def prefill_batch(chunks: Sequence[tuple[int, int]], page_size: int) -> Batch:
    """A request for each `(cached, new)`, on pages of its own."""
    return Batch("prefill", _rows(chunks, page_size))


def decode_batch(batch_size: int, context: int, page_size: int) -> Batch:
    return Batch("decode", _rows([(context - 1, 1)] * batch_size, page_size))


def time_ms(executor: StreamExecutor, batch: Batch) -> float:
    """From launch to result on an idle executor, with the host's share included."""
    began = time.perf_counter()
    executor.launch(batch).result()
    return (time.perf_counter() - began) * 1e3


def period_ms(executor: StreamExecutor, batch: Batch, repeats: int) -> float:
    """From one result to the next with a batch always queued, which hides the host's share."""
    ends = []
    for future in [executor.launch(batch) for _ in range(repeats + 1)]:
        future.result()
        ends.append(time.perf_counter())
    return (ends[-1] - ends[0]) / repeats * 1e3


def _rows(chunks: Sequence[tuple[int, int]], page_size: int) -> list[Row]:
    rows, first_page = [], 0
    for rid, (cached, new) in enumerate(chunks):
        length = cached + new
        request, pages = Request(rid, ((rid, length),), length, 2, 2), pages_for(length, page_size)
        rows.append(Row(rid, request, ((first_page, pages),), cached, new, token=rid % 100))
        first_page += pages
    return rows
