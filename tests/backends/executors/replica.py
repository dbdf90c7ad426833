"""One replica's executors in this process, driven by hand in place of a scheduler."""

import random
import threading

import msgspec
import torch
from pdsim_backends.executors.factory import open_executor
from pdsim_backends.executors.pool import KVPool, PoolShape

from pdsim.core.batch import LAST_SAMPLED, Batch, Row
from pdsim.core.pages import join, pages_for
from pdsim.core.request import Request
from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve


def request_of(id, tokens, output_tokens=100):
    return Request(id, ((id, len(tokens)),), len(tokens), output_tokens, 100, input_ids=tokens)


class ThreadGroup:
    def __init__(self, size):
        self.barrier, self.inputs = threading.Barrier(size, timeout=60), [None] * size

    def member(self, rank):
        def all_reduce(tensor):
            self.inputs[rank] = tensor
            self.barrier.wait()
            total = torch.stack(self.inputs).sum(0)
            self.barrier.wait()
            return total

        return all_reduce


class Replica:
    def __init__(self, keys, *, role="prefill", device="cpu", **side):
        side = {"max_total_tokens": 1024} | side
        self.deployment = resolve(load_scenario(keys | {role: side}))
        self.places = self.deployment.replica(role, 0)
        self.layout = self.places[0].layout
        groups = [ThreadGroup(self.layout.tp_size) for _ in range(self.layout.pp_size)]
        self.pools = [
            KVPool.allocate(PoolShape.of(self.deployment, place), torch.device(device))
            for place in self.places
        ]
        self.executors = [
            open_executor(self.deployment, place, pool, groups[place.pp_rank].member(place.tp_rank))
            for place, pool in zip(self.places, self.pools, strict=True)
        ]
        pages = self.pools[0].shape.pages
        self.free = [(first, 2) for first in range(0, pages - 1, 2)]
        random.Random(0).shuffle(self.free)
        self.pages = {}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for executor in self.executors:
            executor.close()

    def row(self, request, start, count, token=LAST_SAMPLED):
        pages = self.pages.get(request.id, ())
        while sum(n for _, n in pages) < pages_for(start + count, self.pools[0].shape.page_size):
            pages = join(pages, (self.free.pop(),))
        self.pages[request.id] = pages
        return Row(request.id, request, pages, start, count, token)

    def forward(self, kind, *rows_of_groups):
        """The output of each DP-attention group, on which its ranks must agree."""
        counts = tuple(sum(row.count for row in rows) for rows in rows_of_groups)
        batches = [
            Batch(kind if rows else "idle", rows, counts if len(counts) > 1 else ())
            for rows in rows_of_groups
        ]
        tp_size, hidden = self.layout.tp_size, [b""] * self.layout.tp_size
        for first in range(0, len(self.places), tp_size):
            futures = [
                self.executors[place.rank].launch(
                    msgspec.structs.replace(batches[place.dp_rank], hidden=hidden[place.tp_rank])
                )
                for place in self.places[first : first + tp_size]
            ]
            outputs = [future.result(60) for future in futures]
            hidden = [output.hidden for output in outputs]
        size = self.layout.attn_tp_size
        assert all(output == outputs[rank - rank % size] for rank, output in enumerate(outputs))
        return outputs[::size]

    def generate(self, requests, count, chunk=1000):
        """Greedy tokens, and the details of each first one. Only group 0 has work."""
        idle = [[]] * (self.layout.dp_size - 1)
        tokens, details = {}, {}
        for start in range(0, max(request.input_tokens for request in requests), chunk):
            rows = [
                self.row(request, start, min(chunk, request.input_tokens - start))
                for request in requests
                if start < request.input_tokens
            ]
            output = self.forward("prefill", rows, *idle)[0]
            for row, token, detail in zip(rows, output.tokens, output.details, strict=True):
                tokens[row.rid], details[row.rid] = [token], detail
        for step in range(count - 1):
            is_known = step % 3 == 0 or self.layout.pp_size > 1
            rows = [
                self.row(
                    r, r.input_tokens + step, 1, tokens[r.id][-1] if is_known else LAST_SAMPLED
                )
                for r in requests[:: -1 if step % 2 else 1]
            ]
            for row, token in zip(rows, self.forward("decode", rows, *idle)[0].tokens, strict=True):
                tokens[row.rid].append(token)
        return [tokens[r.id] for r in requests], [details[r.id] for r in requests]
