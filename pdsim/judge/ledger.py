"""Every request, as its client saw it."""

from array import array

from pdsim.core import events
from pdsim.core.events import FirstToken, Resolved, Streamed, Submitted
from pdsim.core.request import Request, request_of, sample_of, sample_rid
from pdsim.core.result import STAGES, RequestRecord
from pdsim.judge.histogram import Histogram
from pdsim.scenario.topology import Place

# Entering a queue ends a stage.
_STAGE_ENDED_BY = {
    queue: STAGES.index(stage)
    for queue, stage in {
        events.PREFILL_BOOTSTRAP: "prefill_prepare",
        events.PREFILL_WAITING: "prefill_bootstrap",
        events.PREFILL_FORWARD: "prefill_waiting",
        events.PREFILL_INFLIGHT: "prefill_forward",
        events.PREFILL_DONE: "prefill_transfer_kv_cache",
        events.DECODE_PREALLOC: "decode_prepare",
        events.DECODE_TRANSFER: "decode_bootstrap",
        events.DECODE_WAITING: "decode_transferred",
        events.DECODE_RUNNING: "decode_waiting",
    }.items()
}
_NO_STAGES = array("q", [-1] * len(STAGES))  # a third the size of a list of integers


class Records(dict[int, RequestRecord]):
    """By rid. On real processes a rank's event may be seen before the router's `Submitted`."""

    def __missing__(self, rid: int) -> RequestRecord:
        record = RequestRecord(request_of(rid), sample_of(rid), 0, -1)
        record.stage_ends_ns = _NO_STAGES[:]
        self[rid] = record
        return record


class Ledger:
    def __init__(self) -> None:
        self.records = Records()
        self.requests: dict[int, Request] = {}  # until it is known that they ended rightly
        self.unresolved: set[int] = set()
        self.resolved_ns: dict[int, int] = {}  # of those that did not complete
        self.gaps = Histogram()

    def on_submitted(self, at_ns: int, event: Submitted) -> None:
        request = event.request
        for sample in range(request.samples):
            rid = sample_rid(request.id, sample)
            record = self.records[rid]
            record.input_tokens, record.arrived_ns = request.input_tokens, at_ns
            self.requests[rid] = request
            self.unresolved.add(rid)

    def on_resolved(self, at_ns: int, event: Resolved) -> None:
        record = self.records[event.rid]
        record.outcome, record.reason = event.outcome, event.reason
        self.unresolved.discard(event.rid)
        if event.outcome != "completed":
            self.resolved_ns[event.rid] = at_ns

    def on_leader_moved(self, at_ns: int, place: Place, rid: int, queue: str) -> None:
        stage = _STAGE_ENDED_BY.get(queue)
        if stage is None:
            if queue == events.DECODE_RETRACTED:
                self.records[rid].retractions += 1
            return
        record = self.records[rid]
        if record.stage_ends_ns[stage] < 0:
            record.stage_ends_ns[stage] = at_ns
            if queue == events.PREFILL_BOOTSTRAP:
                record.prefill_replica = place.replica
            elif queue == events.DECODE_PREALLOC:
                record.decode_replica = place.replica

    def on_first_token(self, at_ns: int, event: FirstToken, has_tokens: bool) -> None:
        record = self.records[event.rid]
        record.first_token_ns = record.last_token_ns = at_ns
        record.output_tokens += 1
        record.cached_tokens = event.cached_tokens
        if has_tokens:
            record.tokens = [*(record.tokens or ()), event.token]

    def on_streamed(self, at_ns: int, event: Streamed) -> None:
        records, steps, cadence = self.records, event.steps, event.cadence
        first_ns = last_ns = at_ns
        if cadence:
            first_ns, last_ns = cadence.first_ns, cadence.token_ns(steps - 1)
            self.gaps.add_ramp(cadence.gap_ns, cadence.growth_ns, steps - 1, len(event.rids))
        # Most of a batch had its last token together, so one gap stands for many.
        previous_ns, alike = 0, 0
        for rid in event.rids:
            record = records[rid]
            if record.last_token_ns != previous_ns:
                if alike:
                    self.gaps.add(first_ns - previous_ns, alike)
                previous_ns, alike = record.last_token_ns, 0
            alike += 1
            record.last_token_ns = last_ns
            record.output_tokens += steps
        if alike:
            self.gaps.add(first_ns - previous_ns, alike)
        if event.tokens:
            for index, rid in enumerate(event.rids):
                if (tokens := records[rid].tokens) is not None:
                    tokens += event.tokens[index :: len(event.rids)]
