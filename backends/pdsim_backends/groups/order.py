"""A sequence of collectives that is checked as it goes, and can be wound up from any state.

Every call is an all-gather of what each member believes it is doing. So a mismatch shows at once
on all of them, where gloo would abort or NCCL would hang.
"""

from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from pdsim_backends.ipc.channel import Channel
from pdsim_backends.node.host import Abandoned
from pdsim_backends.node.records import Blocked, Call, Mismatch

_CALLS_KEPT = 8
_CLOSING = b""

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[Call, bytes]).decode


class CollectiveOrder:
    """`enter` is for the host's thread; `exchange` and `close` for one other, in the same order."""

    def __init__(
        self,
        name: str,
        channel: Channel,
        nodes: Sequence[int],
        on_mismatch: Callable[[Mismatch], None],
    ) -> None:
        self.name = name
        self.calls: deque[Call] = deque(maxlen=_CALLS_KEPT)
        self._channel = channel
        self._nodes = tuple(nodes)
        self._on_mismatch = on_mismatch
        self._abandoned = False

    def enter(
        self,
        kind: str,
        shape: Sequence[int],
        tag: str,
        rids: Sequence[int] = (),
        spans: Sequence[tuple[int, int]] = (),
    ) -> Call:
        sequence = self.calls[-1].sequence + 1 if self.calls else 1
        self.calls.append(Call(sequence, kind, tuple(shape), tag, tuple(rids), tuple(spans)))
        return self.calls[-1]

    def blocked_in(self, call: Call) -> Blocked:
        operation = "forward pass" if call.kind == "forward" else f"{call.kind} {call.tag!r}"
        return Blocked(operation, self._nodes, self.name, call.sequence, collective=True)

    def exchange(self, call: Call, payload: bytes, block: int = 0) -> list[bytes]:
        """Kind and shape must match on all members; the rest, within each `block` of them."""
        if not self._abandoned:
            frames = self._channel.all_gather(_encode((call, payload)))
            if _CLOSING not in frames:
                calls, payloads = zip(*map(_decode, frames), strict=True)
                if not (differing := _first_difference(calls, block or len(calls))):
                    return list(payloads)
                self._on_mismatch(
                    Mismatch(self.name, {self._nodes[m]: calls[m] for m in differing})
                )
            self._abandoned = True
        raise Abandoned

    def close(self) -> None:
        """Answer whatever the others have begun until all are here, which leaves gloo clean."""
        while any(frame != _CLOSING for frame in self._channel.all_gather(_CLOSING)):
            pass


def _first_difference(calls: Sequence[Call], block: int) -> tuple[int, int] | None:
    for member, call in enumerate(calls):
        if (call.kind, call.shape) != (calls[0].kind, calls[0].shape):
            return 0, member
        if call != calls[first := member - member % block]:
            return first, member
    return None
