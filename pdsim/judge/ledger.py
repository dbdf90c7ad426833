"""Every request, as its client saw it."""

from array import array
from collections import Counter

from pdsim.core.events import Counted, FirstToken, Resolved, Streamed, Submitted
from pdsim.core.life_cycle import LifeCycle
from pdsim.core.request import Request, request_of, sample_of, sample_rid
from pdsim.core.result import RequestRecord
from pdsim.judge.histogram import Histogram
from pdsim.scenario.topology import Place


class Records(dict[int, RequestRecord]):
    """By rid. On real processes a rank's event may be seen before the router's `Submitted`."""

    def __init__(self, stages: int) -> None:
        self._no_stages = array("q", [-1] * stages)  # a third the size of a list of integers

    def __missing__(self, rid: int) -> RequestRecord:
        record = RequestRecord(request_of(rid), sample_of(rid), 0, -1)
        record.stage_ends_ns = self._no_stages[:]
        self[rid] = record
        return record


class Ledger:
    def __init__(self, life_cycle: LifeCycle) -> None:
        self.records = Records(len(life_cycle.stages))
        self.requests: dict[int, Request] = {}  # until it is known that they ended rightly
        self.unresolved: set[int] = set()
        self.resolved_ns: dict[int, int] = {}  # of those that did not complete
        self.gaps = Histogram()
        self.counts: Counter[str] = Counter()  # for the figures of features
        self.priorities: dict[int, int] = {}  # by request id, unless it is 0
        self._queues = life_cycle.by_name
        self._stage_ended_by = {
            stage.ends_in: (index, stage.coming_from)
            for index, stage in enumerate(life_cycle.stages)
        }

    def on_submitted(self, at_ns: int, event: Submitted) -> None:
        request = event.request
        if request.priority:
            self.priorities[request.id] = request.priority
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

    def on_leader_moved(self, at_ns: int, place: Place, rid: int, origin: str, to: str) -> None:
        record, queue = self.records[rid], self._queues.get(to)
        if ended := self._stage_ended_by.get(to):
            stage, coming_from = ended
            if record.stage_ends_ns[stage] < 0 and coming_from in (None, origin):
                record.stage_ends_ns[stage] = at_ns
        if queue and queue.is_retraction:
            record.retractions += 1
        elif queue and not origin:
            if queue.role == "prefill":
                record.prefill_replica = place.replica
            else:
                record.decode_replica = place.replica

    def on_counted(self, at_ns: int, node: int, event: Counted) -> None:
        self.counts[event.name] += event.amount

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
        # Tokens that come at once share their wait, as benchmark clients count it.
        together = 1 if cadence else steps
        # Most of a batch had its last token together, so one gap stands for many.
        previous_ns, alike = 0, 0
        for rid in event.rids:
            record = records[rid]
            if record.last_token_ns != previous_ns:
                if alike:
                    self.gaps.add((first_ns - previous_ns) // together, alike * together)
                previous_ns, alike = record.last_token_ns, 0
            alike += 1
            record.last_token_ns = last_ns
            record.output_tokens += steps
        if alike:
            self.gaps.add((first_ns - previous_ns) // together, alike * together)
        if event.tokens:
            for index, rid in enumerate(event.rids):
                if (tokens := records[rid].tokens) is not None:
                    tokens += event.tokens[index :: len(event.rids)]
