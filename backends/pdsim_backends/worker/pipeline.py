"""The pipeline's group port, which sends a turn's hidden states from device to device."""

from contextlib import AbstractContextManager

import msgspec
import torch
from msgspec.structs import replace

from pdsim.core.batch import Turn
from pdsim_backends.executors import hidden_states
from pdsim_backends.groups.coordinator import GroupCoordinator
from pdsim_backends.transports.mover import SideStream


class StageLink:
    """The tensor leaves only once the next stage has its turn in hand, so no NCCL kernel waits for
    a stage that has hung.
    """

    def __init__(self, group: GroupCoordinator, nccl_lock: AbstractContextManager[object]) -> None:
        """Collective. NCCL connects at the first send, which is too slow to leave for a run."""
        self._group = group
        self._nccl_lock = nccl_lock
        self._sending, self._receiving = SideStream(group.device), SideStream(group.device)
        if group.rank > 0:
            self.recv(group.rank - 1)
        if group.rank + 1 < group.size:
            ticket = hidden_states.hold(torch.zeros(2**18, device=group.device))
            self.send(group.rank + 1, Turn(hidden=ticket))
        hidden_states.drop_all()

    def send(self, to: int, turn: Turn | None) -> None:
        has_tensor = turn is not None and hidden_states.is_held(turn.hidden)
        self._group.channel.send(to, msgspec.msgpack.encode((turn, has_tensor)))
        if turn and has_tensor:
            values = {"hidden": hidden_states.take(turn.hidden)}
            with self._nccl_lock, self._sending.finished():
                self._group.channel.send(to, b"")  # the earlier stage takes its lock first
                self._group.send_tensor_dict(values, to)

    def recv(self, source: int) -> Turn | None:
        message = self._group.channel.recv(source)
        turn, has_tensor = msgspec.msgpack.decode(message, type=tuple[Turn | None, bool])
        if not (turn and has_tensor):
            return turn
        self._group.channel.recv(source)
        with self._nccl_lock, self._receiving.finished():
            values = self._group.recv_tensor_dict(source)
        return replace(turn, hidden=hidden_states.hold(values["hidden"]))
