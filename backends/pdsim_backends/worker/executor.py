"""The executor port, with a check that the TP group launched the same batch."""

import threading
from collections import deque
from collections.abc import Awaitable, Callable

from pdsim.core.batch import Batch, Output
from pdsim.core.pages import Pages
from pdsim_backends.executors.stream import Gate, StreamExecutor
from pdsim_backends.groups.order import CollectiveOrder
from pdsim_backends.node.host import LoopHost, Pending
from pdsim_backends.node.records import Blocked, Call
from pdsim_backends.node.work import BusyTracker


class GatedExecutor:
    """A pass reaches the device only once every member has launched it.

    So no kernel ever waits for a rank that has diverged or hung, and the ranks outlive the finding.
    """

    def __init__(
        self,
        host: LoopHost,
        work: BusyTracker,
        order: CollectiveOrder | None,
        attn_tp_size: int,
        open_executor: Callable[[Gate], StreamExecutor],
        has_given_up: Callable[[], bool] = lambda: False,
    ) -> None:
        """`has_given_up` says whether an all-reduce has, in which case no pass ends any more."""
        self._has_given_up = has_given_up
        self._host = host
        self._work = work
        self._order = order
        self._attn_tp_size = attn_tp_size
        self._entered: deque[Call] = deque()
        self._executor = open_executor(self._pass_gate)

    def launch(self, batch: Batch) -> Awaitable[Output]:
        blocked = Blocked("forward pass")
        if self._order:
            rids = [row.rid for row in batch.rows]
            spans = [(row.start, row.count) for row in batch.rows]
            call = self._order.enter("forward", batch.dp_tokens, batch.kind, rids, spans)
            self._entered.append(call)
            blocked = self._order.blocked_in(call)
        forward = self._executor.launch(batch)
        output = Pending[Output](self._host, blocked)

        def end(_: object) -> None:
            self._work.end()
            if not self._has_given_up():
                output.follow(forward)

        forward.add_done_callback(end)
        return output

    def offload(self, pages: Pages, tokens: int) -> Awaitable[object]:
        copied = self._executor.offload(pages, tokens)
        return Pending[object](self._host, Blocked("KV offload")).follow(copied)

    def restore(self, copy: object, pages: Pages) -> Awaitable[None]:
        restored = self._executor.restore(copy, pages)
        return Pending[None](self._host, Blocked("KV restore")).follow(restored)

    def copy(self, rid: int, source: Pages, target: Pages, delay_ns: int = 0) -> Awaitable[None]:
        copied = Pending[None](self._host, Blocked("copy to the host tier"))

        def start() -> None:
            copied.follow(self._executor.copy(source, target))

        if delay_ns:
            self._host.call_later(delay_ns, start)
        else:
            start()
        return copied

    def close(self) -> None:
        """Blocks until every member has closed too."""
        self._executor.close(timeout_s=threading.TIMEOUT_MAX)
        if self._order:
            self._order.close()

    def _pass_gate(self, batch: Batch) -> None:
        if self._order:
            self._order.exchange(self._entered.popleft(), b"", self._attn_tp_size)
        self._work.begin()
