"""Runs a rank's threads as greenlets: one at a time, and only when pdsim says so."""

import os
import signal
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NoReturn, TypeVar

from greenlet import GreenletExit, getcurrent, greenlet

from pdsim.core.events import Crashed, Violated
from pdsim.sim.kernel import Stopped
from pdsim_backends.engines.sglang.wire import (
    INSPECTOR,
    Deed,
    Exited,
    Frame,
    Inspection,
    RankSpec,
    Report,
    Resume,
    ThreadStarted,
    Unsupported,
    Wait,
    describe,
)

T = TypeVar("T")
Body = Callable[[], None]

_RUNAWAY_CPU_S = 4
_SGLANG = "/sglang/srt/"
_HARNESS = os.path.dirname(__file__)
_LOOKS = ("observe", "audit_rooms", "launched", "submit", "_take_output", "_compute")


class Simulated(Exception):
    """An error that a stand-in raises because the real library would."""


class Strand(greenlet):
    """One of SGLang's threads."""

    def __init__(self, gate: "Gate", number: int, name: str, body: Body | None) -> None:
        super().__init__(parent=gate.hub)
        self.gate, self.number, self.name = gate, number, name
        self.body = body
        self.polling_since_ns: int | None = None  # while it does nothing but sleep
        self.stream: Any = None
        self.rid = -1  # whose chunk it is sending
        self.last_write: tuple[str, str, bool] | None = None  # of that chunk

    def run(self, resume: Resume) -> Wait:
        body, self.body = self.body, None
        try:
            if body:
                body()
        except GreenletExit:
            pass
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                raise
            self.gate.note_crash(error)
        return Exited()


class Gate:
    """`host` is what the ranks that share this process share."""

    def __init__(self, spec: RankSpec, host: dict[Any, Any]) -> None:
        self.spec, self.host = spec, host
        self.hub = getcurrent()
        self.now_ns = spec.started_ns
        self.is_ready = False  # until then, a rank with a process of its own runs freely
        self.strands: list[Strand] = []
        self.front: Any = None  # on a leader
        self.scheduler: Any = None
        self.inspect: Callable[[], Inspection] = lambda: Inspection([], self.stacks(), "", "")
        self._parts: dict[Callable[..., Any], Any] = {}
        self._deeds: list[Deed] = []
        self._is_closing = False
        self._steps = self._steps_at_last_look = 0

    def part(self, kind: Callable[["Gate"], T]) -> T:
        """This rank's one instance of a stand-in's state."""
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        part: T = self._parts[kind]
        return part

    def step(self, resume: Resume) -> Report:
        self.now_ns = resume.now_ns
        if resume.thread == INSPECTOR:
            return Report([self.inspect()], Exited())
        self._steps += 1
        wait = self.strands[resume.thread].switch(resume)
        deeds, self._deeds = self._deeds, []
        return Report(deeds, wait)

    def close(self) -> None:
        self._is_closing = True
        for strand in self.strands:
            if strand:
                strand.throw()

    def stop_if_runaway(self) -> None:
        if self.is_ready and self._steps == self._steps_at_last_look:
            raise Stopped(f"{strand_here().name} ran for {_RUNAWAY_CPU_S} s without yielding")
        self._steps_at_last_look = self._steps

    # For the rank's threads

    def tell(self, deed: Deed) -> None:
        self._deeds.append(deed)

    def wait(self, wait: Wait) -> Resume:
        if self._is_closing:
            raise GreenletExit
        strand_here().polling_since_ns = None
        resume: Resume = self.hub.switch(wait)
        return resume

    def spawn(self, name: str, body: Body) -> Strand:
        strand = Strand(self, len(self.strands), name, body)
        self.strands.append(strand)
        if strand.number:
            self.tell(ThreadStarted(strand.number, name))
        return strand

    def refuse(self, what: str) -> NoReturn:
        """It is told as well as raised, since SGLang may swallow the exception."""
        self.tell(Unsupported(what))
        raise NotImplementedError(what)

    def note_crash(self, error: BaseException) -> None:
        if self._is_closing:
            return
        cause = error.__context__ or error  # a transfer thread raises anew what it has caught
        stack = describe(frames_of(traceback.walk_tb(error.__traceback__)))
        text = f"{type(error).__name__}: {error}"
        if not self.is_ready:
            self.tell(Unsupported("it did not start:\n" + _tail(error)))
        elif not stack or _is_the_harness_at_fault(cause):
            self.tell(Unsupported(_tail(cause)))
        elif "leak detected" in text.lower():
            self.tell(Violated("leak", "SGLang's own memory check", " ".join(str(error).split())))
        else:
            self.tell(Crashed(text, stack))

    def stacks(self) -> list[tuple[str, list[Frame]]]:
        return [
            (strand.name, frames_of(traceback.walk_stack(strand.gr_frame))[::-1])
            for strand in self.strands
            if strand.gr_frame
        ]


def watch_for_runaways() -> None:
    """In this process, from now on. No simulated deadline could stop a loop that never waits."""

    def look(number: int, frame: FrameType | None) -> None:
        if gate := current():
            gate.stop_if_runaway()

    signal.signal(signal.SIGVTALRM, look)
    signal.setitimer(signal.ITIMER_VIRTUAL, _RUNAWAY_CPU_S, _RUNAWAY_CPU_S)


def current() -> Gate | None:
    """The rank whose thread this is, if it is one's."""
    return getattr(getcurrent(), "gate", None)


def gate_here() -> Gate:
    return strand_here().gate


def strand_here() -> Strand:
    strand: Any = getcurrent()
    return strand  # type: ignore[no-any-return]


def frames_of(frames: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    """Those in SGLang's code."""
    return [
        (file[file.rindex(_SGLANG) + 1 :], line, frame.f_code.co_name)
        for frame, line in frames
        if _SGLANG in (file := frame.f_code.co_filename)
    ]


def _is_the_harness_at_fault(error: BaseException) -> bool:
    """If it arose in a stand-in or for want of one, or under a look that pdsim took at SGLang."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [code for code in codes if code.co_filename.startswith(_HARNESS)]
    return not isinstance(error, Simulated | Stopped) and (
        "CUDA" in str(error)
        or "torch/distributed" in codes[-1].co_filename
        or codes[-1] in ours
        or any(code.co_name in _LOOKS for code in ours)
    )


def _tail(error: BaseException) -> str:
    return "".join(traceback.format_exception(error, limit=-4, chain=False)).rstrip()
