"""A workload that lists its requests."""

from collections import defaultdict
from collections.abc import Iterator

from pdsim.core.keys import ns_from_s
from pdsim.core.request import Arrival, Request
from pdsim.scenario.workload_schema import Scripted
from pdsim.workloads.prefixes import PrefixIndex, prefixed


class Script:
    def __init__(self, script: tuple[Scripted, ...]) -> None:
        self._script = script
        self.total = len(script)

    def arrivals(self) -> Iterator[Arrival]:
        index = PrefixIndex()
        prefix_streams: dict[int, int] = defaultdict(index.fresh_stream)
        for id, entry in sorted(enumerate(self._script), key=lambda pair: pair[1].at_s):
            if entry.input_ids:
                spans = index.spans(entry.input_ids)
            else:
                shared, own = prefix_streams[entry.prefix], index.fresh_stream()
                spans = prefixed(shared, entry.prefix_tokens, own, entry.input_tokens)
            request = Request(
                id=id,
                spans=spans,
                input_tokens=spans[-1][1],
                output_tokens=entry.output_tokens,
                max_new_tokens=entry.max_new_tokens or entry.output_tokens,
                samples=entry.samples,
                reject_first_token=entry.reject_first_token,
                input_ids=entry.input_ids,
                adapter=entry.adapter,
                priority=entry.priority,
            )
            yield Arrival(ns_from_s(entry.at_s), request)

    def follow_ups(self, request_id: int, now_ns: int) -> list[Arrival]:
        return []
