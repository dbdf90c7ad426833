"""Puts together what spans lines: tracebacks, py-spy's dumps and Python's own."""

import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import PurePath

from pdsim.core.keys import Role
from pdsim.importers.logs.evidence import Event, Evidence, Frame, Line, Stack, Stream
from pdsim.importers.logs.headers import rank_in_title, ranks_in_caption
from pdsim.importers.logs.signs import Seen, recognise

_PYTHON_FRAME = re.compile(r'File "([^"]{1,400})", line \S{1,12} in (\S{1,200})')
_SPY_FRAME = re.compile(r"(\S.{0,400}?) \(([^()\s]{1,400}?)(?::\d+)?\)")
_SPY_LOCAL = re.compile(r" {8,}\w+:(?: |$)")  # with --locals
_SPY_PROCESS = re.compile(r"Process (\d{1,9}): (.{0,300})")
_THREAD = re.compile(r"(?:Thread|Current thread|Stack) (?:(\w+) )?\((idle|active|most recent)")
_EXCEPTION = re.compile(
    r"((?:[A-Za-z_]\w*\.)*\w*(?:Error|Exception|Interrupt|Exit|Timeout|Empty|Iteration|Disconnect))"
    r"(?::|$)"
)
# Any other class is printed with its module, as in `zmq.error.Again: ...`.
_OTHER_EXCEPTION = re.compile(r"(?!self\.)((?:[A-Za-z_]\w*\.)+\w+)(?:: |$)")
_FATAL = re.compile(r"hit an exception|encountered a fatal error|failed to start|WorkerProc failed")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
# A traceback through one of these was in a scheduler's or a worker's loop.
_LOOP = re.compile(
    r"run_scheduler_process|event_loop_\w+|run_event_loop|run_busy_loop|run_engine_core"
    r"|worker_busy_loop|worker_main|run_batch|execute_model|_process_engine_step"
)
_ENGINE_PATH = re.compile(r"(?:^|/)(sglang|vllm)/")
_COLLECTIVES = re.compile(r"distributed_c10d|pynccl")
_MOVES_KV = re.compile(r"/disaggregation/\w+/conn\.py|/kv_connector/")
_CLEANS_UP = re.compile(r"close|teardown|shutdown|__del__")
_FROM_PEERS = re.compile(r"RuntimeError|Dist\w*Error")
_STOPPED = ("KeyboardInterrupt", "SystemExit", "CancelledError", "GeneratorExit")
_MOST_FRAMES = 128
_CAPTION_LINES = 3
_MOST_OPEN = 16
_PATIENCE = 40  # lines that are no frame, after which a traceback counts as ended


@dataclass
class _Traceback:
    rank: str | None
    start: Line
    is_fatal: bool
    is_of_thread: bool
    frames: deque[Frame] = field(default_factory=lambda: deque(maxlen=_MOST_FRAMES))
    error: str = ""
    last: Line | None = None  # the exception's line
    seen: Seen | None = None
    is_open: bool = True


@dataclass
class _Dump:
    """Of one process."""

    line: Line
    rank: str | None
    pid: str = ""
    title: str = ""
    fatal: Event | None = None  # the signal that made Python print it
    threads: deque[list[Frame]] = field(default_factory=lambda: deque(maxlen=256))
    main: list[Frame] | None = None
    thread_ids: set[str] = field(default_factory=set)
    captioned: list[str] = field(default_factory=list)  # the ranks that a line above it names


class Stacks:
    """Takes the lines of one process, or all that a stream has without a process's name."""

    def __init__(self, evidence: Evidence, stream: Stream) -> None:
        self._evidence, self._stream = evidence, stream
        self._tracebacks: list[_Traceback] = []
        self._dump: _Dump | None = None
        self._announced: tuple[str | None, bool] | None = None  # by whom, and if it is a thread's
        self._caption: Line | None = None
        self._is_chained = False
        self._patience = 0

    def add(self, line: Line, message: str, rank: str | None, has_header: bool) -> bool:
        """Says whether the line was part of a stack, and so no sign by itself."""
        if self._dump and self._dump.title and _SPY_LOCAL.match(message):
            return True
        text = message.strip(" \t|+")
        if "Traceback (most recent call last)" in text:
            self._start_traceback(line, text, rank)
        elif text.startswith("Exception in thread") or _FATAL.search(text, 0, 120):
            self._announced = (rank, text.startswith("Exception in thread"))
            self._patience = _PATIENCE
            return False
        elif not (self._add_to_traceback(line, message) or self._add_to_dump(line, text, rank)):
            if not has_header and text.strip("`"):
                self._extend_error(text)
                self._note_caption(line)
            self._patience -= 1
            if self._patience == 0:
                self.close()
            return False
        self._patience = _PATIENCE
        return True

    @property
    def is_open(self) -> bool:
        """Whether a line may belong to a traceback, or introduce one."""
        return bool(self._tracebacks or self._announced)

    def start_fatal_dump(self, event: Event) -> None:
        self._close_dump()
        self._dump = _Dump(event.line, event.rank, fatal=event)
        self._patience = _PATIENCE

    def close(self) -> None:
        while self._tracebacks:
            self._report(self._tracebacks.pop(0))
        self._close_dump()
        self._announced = None

    def _start_traceback(self, line: Line, text: str, rank: str | None) -> None:
        self._close_dump()
        if self._is_chained and self._tracebacks:
            self._is_chained, self._tracebacks[-1].is_open = False, True
            return
        for ended in [each for each in self._tracebacks if not each.is_open]:
            self._tracebacks.remove(ended)
            self._report(ended)
        announcer, is_of_thread = self._announced or (None, False)
        is_fatal = bool(_FATAL.search(text) or (self._announced and not is_of_thread))
        traceback = _Traceback(announcer if rank is None else rank, line, is_fatal, is_of_thread)
        self._announced = None
        if len(self._tracebacks) >= _MOST_OPEN:
            self._report(self._tracebacks.pop(0))
        self._tracebacks.append(traceback)
        if len({each.rank for each in self._tracebacks}) > 1:
            for each in self._tracebacks:  # whose lines follow cannot be told
                each.rank = None

    def _add_to_traceback(self, line: Line, message: str) -> bool:
        text, is_indented = message.strip(" \t|+"), message.startswith("  ")
        traceback = next((each for each in self._tracebacks if each.is_open), None)
        if text.startswith(_CHAINED):
            self._is_chained = bool(self._tracebacks)
            return True
        frame = _PYTHON_FRAME.match(text) if text.startswith("File ") else None
        if frame and not traceback and not self._dump and ", in " in text:
            self._start_traceback(line, "", None)  # the paste begins in the middle of it
            traceback = self._tracebacks[-1]
        if not traceback:
            return False
        if frame:
            traceback.frames.appendleft(Frame(frame[2], frame[1]))
        elif error := _EXCEPTION.match(text) or (not is_indented and _OTHER_EXCEPTION.match(text)):
            traceback.error, traceback.last = error[1], line._replace(text=text[:600])
            traceback.seen = recognise(text) or traceback.seen
            traceback.is_open = False
        return bool(frame) or not traceback.is_open

    def _extend_error(self, text: str) -> None:
        """An exception's message may go on, and say only then what happened."""
        if self._tracebacks and self._patience > _PATIENCE - 3:
            traceback = self._tracebacks[-1]
            if not traceback.is_open and not traceback.seen and "NCCL" in str(traceback.last):
                traceback.seen = recognise(text)

    def _report(self, traceback: _Traceback) -> None:
        frames, seen = tuple(traceback.frames), traceback.seen
        in_engine = self._note_engine(frames)
        is_fatal = traceback.is_fatal or any(_LOOP.fullmatch(each.function) for each in frames)
        if traceback.error.endswith(_STOPPED):
            kind = "stopped" if traceback.error == "KeyboardInterrupt" else ""
        elif seen and (seen.sign.nature != "note" or not is_fatal):
            kind = seen.sign.kind
        elif not traceback.last:
            kind = "cut_traceback"
        elif frames and "shm_broadcast" in frames[0].path and "Timeout" in traceback.error:
            kind = "rpc_timeout"
        elif frames and _COLLECTIVES.search(frames[0].path) and _FROM_PEERS.search(traceback.error):
            kind = "collective_error"
        elif is_fatal or (traceback.is_of_thread and in_engine):
            kind = "exception"
        elif any(_MOVES_KV.search(each.path) for each in frames) and not any(
            _CLEANS_UP.search(each.function) for each in frames
        ):
            kind = "transfer_exception"
        else:
            kind = "other_exception"
        if not kind:
            return
        line = (traceback.last or traceback.start)._replace(time_s=traceback.start.time_s)
        fields = {"error": traceback.error} | (seen.fields if seen else {})
        if is_fatal:
            fields["fatal"] = "yes"
        role = self._note_role(frames) or (seen.role if seen else None)
        self._evidence.add(Event(self._stream, traceback.rank, role, kind, line, fields, frames))

    def _note_caption(self, line: Line) -> None:
        if len(line.text) < 200 and "P" in line.text and ranks_in_caption(line.text):
            self._caption = line
            if self._dump and self._dump.threads and not self._dump.fatal:
                self._close_dump()

    def _captioned(self, line: Line) -> list[str]:
        caption = self._caption
        is_above = caption and line.number - caption.number <= _CAPTION_LINES
        return ranks_in_caption(caption.text) if caption and is_above else []

    def _add_to_dump(self, line: Line, text: str, rank: str | None) -> bool:
        if text.startswith("Process ") and (process := _SPY_PROCESS.match(text)):
            self._close_dump()
            self._dump = _Dump(line, rank_in_title(process[2]) or None, process[1], process[2])
            return True
        if thread := _THREAD.match(text):
            self._start_thread(line, text, rank, thread[1] or "")
            return True
        if not (self._dump or self._captioned(line)) or not (frame := _frame(text)):
            return False
        if not self._dump:
            self._dump = _Dump(self._caption or line, rank, captioned=self._captioned(line))
        if not self._dump.threads:
            self._dump.threads.append([])
        if len(self._dump.threads[-1]) < _MOST_FRAMES:
            self._dump.threads[-1].append(frame)
        return True

    def _start_thread(self, line: Line, text: str, rank: str | None, thread_id: str) -> None:
        is_main = '"MainThread"' in text
        dump = self._dump
        if not dump or thread_id in dump.thread_ids or (is_main and dump.main is not None):
            self._close_dump()
            dump = self._dump = _Dump(line, rank, thread_id if is_main else "")
            dump.captioned = self._captioned(line)
        if len(dump.thread_ids) < 1024:
            dump.thread_ids.add(thread_id)
        dump.threads.append([])
        if is_main or (dump.fatal and text.startswith("Current")):
            dump.main = dump.threads[-1]

    def _close_dump(self) -> None:
        dump, self._dump = self._dump, None
        if not dump or not dump.threads:
            return
        loops = [each for each in dump.threads if any(_LOOP.fullmatch(f.function) for f in each)]
        frames = tuple((loops[0] if loops else dump.main) or ())
        if not frames and len(dump.threads) == 1:
            frames = tuple(dump.threads[0])
        role = self._note_role(frames)
        self._note_engine(frames)
        if dump.fatal:
            dump.fatal.frames, dump.fatal.own_role = tuple(dump.main or frames), role
        elif frames:
            rank = dump.rank or self._stream.rank_of_pid.get(dump.pid)
            if rank is None:
                rank = rank_in_title(PurePath(self._stream.file).stem.upper()) or None
            if rank is None and dump.title:
                rank = ""
            ranks: list[str | None] = [] if dump.rank else [*dump.captioned]
            for each in ranks or [rank]:
                self._stream.add_rank(each or "", dump.pid if each is not None else "")
                stack = Stack(self._stream, each, role, dump.line, dump.title, dump.pid, frames)
                self._evidence.stacks.append(stack)
            if dump.title.lower().startswith(("sglang", "vllm")):
                self._stream.engine = "sglang" if dump.title.startswith("sglang") else "vllm"

    def _note_engine(self, frames: tuple[Frame, ...]) -> bool:
        for frame in frames:
            if match := _ENGINE_PATH.search(frame.path):
                self._stream.engine = "sglang" if match[1] == "sglang" else "vllm"
                return True
        return False

    def _note_role(self, frames: tuple[Frame, ...]) -> Role | None:
        for frame in frames:
            if match := re.fullmatch(r"event_loop_\w*disagg_(prefill|decode)", frame.function):
                role: Role = "prefill" if match[1] == "prefill" else "decode"
                self._stream.roles.add(role)
                return role
        return None


def _frame(text: str) -> Frame | None:
    if match := _PYTHON_FRAME.match(text):
        return Frame(match[2], match[1])
    match = _SPY_FRAME.fullmatch(text)
    if not match or not re.search(r"\.\w|python|<", match[2]):
        return None
    # Newer releases of py-spy put a method's class before its name.
    return Frame(match[1].rpartition(".")[2] if match[2].endswith(".py") else match[1], match[2])
