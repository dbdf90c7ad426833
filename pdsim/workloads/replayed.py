"""Prompts, and usually their times, from a trace."""

from collections.abc import Iterator
from pathlib import Path
from random import Random

from pdsim.core.keys import ns_from_s
from pdsim.core.problems import BadKey
from pdsim.core.request import Request
from pdsim.importers.traces.selection import Selection
from pdsim.scenario.distributions import draw_seconds
from pdsim.scenario.workload_schema import WorkloadKeys
from pdsim.workloads.clients import Clients, Conversation, Turn, arrival_times
from pdsim.workloads.prefixes import PrefixIndex


def replay(path: str, keys: WorkloadKeys, seed: int) -> Clients:
    selection = Selection(Path(path), keys)
    if not selection.has_times:
        cause = f"{path} has no {selection.format.time}"
        if not keys.rate_per_s and not keys.max_concurrency:
            raise BadKey(
                ("workload", "trace"),
                f"{cause}; set workload.rate_per_s or workload.max_concurrency",
            )
        if keys.end_s is not None:
            raise BadKey(("workload", "end_s"), f"{cause}; cut it with workload.requests")
    clients = Clients(_conversations(selection, keys, seed), selection.total, keys.max_concurrency)
    clients.notes = selection.notes
    if selection.has_times and keys.rate_per_s:
        clients.notes.append("workload.rate_per_s took the place of the trace's own times")
    return clients


def _conversations(selection: Selection, keys: WorkloadKeys, seed: int) -> Iterator[Conversation]:
    index = PrefixIndex(selection.block_size or 1)
    random = Random(f"{seed}/prompts")
    drawn_times = arrival_times(keys.rate_per_s, keys.burstiness, seed)
    for id, (recorded_ns, row) in enumerate(selection):
        request = Request(
            id=id,
            spans=index.spans(row.blocks or (), row.input_tokens),
            input_tokens=row.input_tokens,
            output_tokens=row.output_tokens,
            max_new_tokens=keys.max_new_tokens or row.output_tokens,
            samples=keys.samples,
        )
        at_ns = next(drawn_times) if keys.rate_per_s else round(recorded_ns / keys.speedup)
        yield at_ns, iter([Turn(request, ns_from_s(draw_seconds(keys.pause_s, random)))])
