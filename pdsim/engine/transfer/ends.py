"""All that a scheduler asks of its end of a transfer. A poll gives a `KVPoll`."""

from typing import Any

from pdsim.core.messages import Message
from pdsim.core.metadata import Metadata
from pdsim.engine.parts import Part
from pdsim.engine.req import DecodeReq, PrefillReq
from pdsim.engine.scheduler import Scheduler


class PrefillEnd(Part):
    def __init__(self, scheduler: Scheduler[Any]) -> None:
        self.scheduler = scheduler
        self.ports = scheduler.ports

    def open(self, req: PrefillReq) -> None:
        """It has entered the bootstrap queue."""
        raise NotImplementedError

    def on_message(self, message: Message) -> None:
        """From a decode rank."""

    def expire_orphans(self) -> None:
        """Give up on whatever decode began for a request that never came."""

    def worth_polling(self, bootstrap: dict[int, PrefillReq]) -> list[PrefillReq]:
        """Those that may be able to leave the queue, oldest first."""
        return list(bootstrap.values())

    def poll(self, req: PrefillReq) -> int:
        """WAITING_FOR_INPUT lets it be computed, and SUCCESS lets it be released."""
        raise NotImplementedError

    def on_admitted(self, req: PrefillReq) -> None:
        """It has left the bootstrap queue."""

    def send(self, req: PrefillReq, end_page: int, is_last: bool) -> None:
        """Its pages up to `end_page` are computed. With the last, its slot holds the metadata."""
        raise NotImplementedError

    def on_computed(self, req: PrefillReq) -> None:
        """After each vote of TRANSFERRING in the inflight queue: every rank has sent its last."""

    def failure_of(self, req: PrefillReq) -> str | None:
        raise NotImplementedError

    def give_up(self, req: PrefillReq) -> None:
        raise NotImplementedError

    def is_settled(self, req: PrefillReq) -> bool:
        """Whether the transfer can no longer read its pages."""
        raise NotImplementedError

    def close(self, number: int) -> None:
        """The request in this room is forgotten."""
        raise NotImplementedError

    def needs(self, req: PrefillReq) -> str | None:
        """For a finding: what the transfer waits for, if it is what holds the request up."""
        return None


class DecodeEnd(Part):
    def __init__(self, scheduler: Scheduler[Any]) -> None:
        self.scheduler = scheduler
        self.ports = scheduler.ports

    def open(self, req: DecodeReq) -> None:
        """It has entered the prealloc queue."""
        raise NotImplementedError

    def on_message(self, message: Message) -> None:
        """From a prefill rank."""

    def poll(self, req: DecodeReq) -> int:
        """WAITING_FOR_INPUT lets it be given memory, and SUCCESS lets it run."""
        raise NotImplementedError

    def start_transfer(self, req: DecodeReq) -> None:
        """It has its pages and its slot."""
        raise NotImplementedError

    def metadata(self, req: DecodeReq) -> Metadata | None:
        """What is in its slot, if that is its own."""
        metadata = None if req.slot is None else self.ports.transport.load_metadata(req.slot)
        return metadata if metadata and metadata.room == req.room else None

    def failure_of(self, req: DecodeReq) -> str | None:
        raise NotImplementedError

    def cancel(self, req: DecodeReq) -> None:
        raise NotImplementedError

    def is_settled(self, req: DecodeReq) -> bool:
        """Whether the transfer can no longer write to its pages or its slot."""
        raise NotImplementedError

    def close(self, req: DecodeReq) -> None:
        """The transfer is over. This may be called more than once."""
        raise NotImplementedError

    def needs(self, req: DecodeReq) -> str | None:
        """For a finding: what the transfer waits for, if it is what holds the request up."""
        return None
