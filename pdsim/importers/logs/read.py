"""Streams the files through the readers, a line at a time, and keeps what they recognise."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TextIO

from pdsim.core.errors import InputError
from pdsim.core.text import open_text
from pdsim.importers.logs.batches import Batches, batch_kind
from pdsim.importers.logs.clock import Clock
from pdsim.importers.logs.evidence import (
    MAX_QUOTED_CHARACTERS,
    MAX_RANKS,
    MAX_SERIES,
    MAX_STREAMS,
    Event,
    Evidence,
    Line,
    Stream,
)
from pdsim.importers.logs.headers import Header, engine_header, library_header
from pdsim.importers.logs.prefixes import PADDING, Unwrapped, undecorated, unwrap
from pdsim.importers.logs.scrapes import Scrapes
from pdsim.importers.logs.signs import recognise
from pdsim.importers.logs.stacks import Stacks

MAX_FILES = 10_000
_CHUNK = 2**20  # characters; also the most that is read of one line
_ARGUMENTS = re.compile(r"server_args=(?:ServerArgs\(|\{)|non-default args: ")
_ROLE_ARGUMENT = re.compile(
    r"""(?:disaggregation_mode|kv_role)['"]?[=:] ?['"](prefill|decode|kv_producer|kv_consumer)"""
)
_MOST_ARGUMENT_CHARACTERS = 64_000
_DEBUG_INFO_LINES = 3  # the watchdog lists its batch this far under its header
_ACCESS = ("INFO:     ", "INFO: ")  # uvicorn's
# These quote the user's prompt, which may itself be a pasted log.
_QUOTING = ("Receive: obj=", "Finish: obj=", "Received request ", "Generated response ")


def read_evidence(paths: Sequence[Path], left_out: Iterable[str] = ()) -> Evidence:
    """A folder stands for the files under it, but for hidden ones and those named in `left_out`."""
    reader = _Reader()
    for path, is_named in _files(paths, set(left_out)):
        try:
            reader.read(path)
        except InputError as error:
            is_partly_read = reader.evidence.files.get(str(path))
            if is_named and not is_partly_read:
                raise
            reader.evidence.note(f"{'the rest of' if is_partly_read else 'left out'} {error}")
    if not reader.evidence.files:
        reasons = "".join(f"; {note}" for note in list(reader.evidence.notes)[:3])
        raise InputError(f"found no file to read in {', '.join(map(str, paths))}{reasons}")
    return reader.finish()


def _files(paths: Sequence[Path], left_out: set[str]) -> list[tuple[Path, bool]]:
    found: dict[Path, tuple[Path, bool]] = {}
    for path in paths:
        if not path.is_dir():
            found.setdefault(path.absolute(), (path, True))
            continue
        inside = []
        for file in path.rglob("*"):
            is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            if not is_hidden and file.name not in left_out and file.is_file():
                inside.append(file)
            if len(inside) > MAX_FILES:
                raise InputError(f"{path}: more than {MAX_FILES:,} files; name those of one run")
        for file in sorted(inside):
            found.setdefault(file.absolute(), (file, False))
    return list(found.values())


def _lines(file: TextIO, chunk: str) -> Iterator[str]:
    rest = ""
    while chunk:
        lines = chunk.split("\n")
        lines[0] = (rest + lines[0])[:_CHUNK]
        rest = lines.pop()
        yield from lines
        chunk = file.read(_CHUNK)
    if rest:
        yield rest


class _Reader:
    def __init__(self) -> None:
        self.evidence = Evidence()
        self._clock = Clock()
        self._scrapes = Scrapes()
        self._batches: dict[tuple[Stream, str | None, str], Batches] = {}
        self._unwrap_prefix = lru_cache(maxsize=1024)(_unwrap_prefix)
        # Of the file that is being read:
        self._file = ""
        self._streams: dict[str, Stream] = {}
        self._stacks: dict[tuple[Stream, str], Stacks] = {}
        self._own_clocks: set[Stream] = set()
        self._introduced: dict[Stream, tuple[str | None, int]] = {}  # a rank, and on which line
        self._strange_prefix = ""

    def read(self, path: Path) -> None:
        self._file, self._strange_prefix = str(path), ""
        self._streams, self._stacks = {}, {}
        with open_text(path) as file:
            chunk = file.read(_CHUNK)
            if "\0" in chunk[:64].strip("\0"):  # a rotated log may begin with a hole
                raise InputError(
                    f"{path}: this is not text; if it is a flight recorder's dump, give what "
                    "`torchfrtrace` prints for it"
                )
            is_json = chunk.lstrip().startswith("{") and '"loads"' in chunk
            if is_json and self._scrapes.add_snapshots(self._stream(Unwrapped("")), chunk):
                self.evidence.files[self._file] = len(chunk.splitlines())
                return
            self._read_lines(_lines(file, chunk))

    def finish(self) -> Evidence:
        batches = [each.series() for each in self._batches.values()]
        self.evidence.series = batches + self._scrapes.series()
        return self.evidence

    def _read_lines(self, lines: Iterator[str]) -> None:
        number = 0
        try:
            for number, line in enumerate(lines, 1):
                self._read_line(number, line)
        finally:  # a file that breaks off still counts as far as it goes
            self.evidence.files[self._file] = number
            for stacks in self._stacks.values():
                stacks.close()
            self._scrapes.end_file()

    def _read_line(self, number: int, line: str) -> None:
        line = undecorated(line).rstrip(PADDING)
        header = None if line.startswith('{"') else engine_header(line)
        if header:
            wrapper, self._strange_prefix = self._unwrap_prefix(header.prefix)
            self._take(number, wrapper, header)
            return
        wrapper = unwrap(line)
        for text in wrapper.text.split("\n"):
            if self._strange_prefix and (match := re.match(self._strange_prefix, text)):
                text = text[match.end() :]
            self._take(number, wrapper, engine_header(text) or library_header(text))

    def _take(self, number: int, wrapper: Unwrapped, header: Header) -> None:
        stream = self._streams.get(wrapper.source) or self._stream(wrapper)
        message, rank = header.message, header.rank
        if header.stamp and header.engine:
            self._own_clocks.add(stream)
        # A collector's clock may be in another zone than the engine's, so only one is used.
        stamp = header.stamp if stream in self._own_clocks else wrapper.time[:19] or header.stamp
        if stamp and (time_s := self._clock.seconds(stamp)) is not None:
            stream.last_s = time_s
            if stream.first_s is None:
                stream.first_s = time_s
        if header.engine:
            stream.engine = header.engine
            if rank is not None and (rank not in stream.ranks or header.pid):
                stream.add_rank(rank, header.pid)
        if kind := batch_kind(message):
            self._add_batch(stream, rank, kind, number, message)
        elif message and not message.startswith(_ACCESS + _QUOTING):
            self._take_rare(stream, number, header)

    def _take_rare(self, stream: Stream, number: int, header: Header) -> None:
        message = header.message
        if message.startswith(("sglang", "vllm")) and self._scrapes.add_line(
            stream, number, message
        ):
            return
        line = Line(stream.file, number, stream.last_s, message[:MAX_QUOTED_CHARACTERS].strip())
        if _ARGUMENTS.search(message, 0, 200):
            _add_arguments(stream, line, message)
            return
        if header.engine == "sglang" and message.endswith("debug info:"):
            self._introduced[stream] = (header.rank, number)
        elif header.rank is None and stream in self._introduced:
            introducer, at = self._introduced[stream]
            if number - at <= _DEBUG_INFO_LINES and ".reqs=[" in message[:100]:
                header = header._replace(rank=introducer)
        stacks = self._stacks_of(stream, header)
        if stacks.add(line, message, header.rank, bool(header.stamp)):
            return
        if seen := recognise(message):
            if seen.role:
                stream.roles.add(seen.role)
            # Ray prints one rank's line for all whose lines are alike.
            rank = None if "x across cluster]" in message else header.rank
            event = Event(stream, rank, seen.role, seen.sign.kind, line, seen.fields)
            self.evidence.add(event)
            if message.startswith("Fatal Python error"):
                stacks.start_fatal_dump(event)
        elif header.is_error and not message.startswith(" ") and not stacks.is_open:
            self.evidence.add(Event(stream, header.rank, None, "logged_error", line))

    def _stacks_of(self, stream: Stream, header: Header) -> Stacks:
        """vLLM and torch name the process on every line of a traceback; SGLang on the first."""
        writer = "" if header.engine == "sglang" else header.pid or header.rank or ""
        key = (stream, writer if len(self._stacks) < MAX_RANKS else "")
        if key not in self._stacks:
            self._stacks[key] = Stacks(self.evidence, stream)
        return self._stacks[key]

    def _add_batch(
        self, stream: Stream, rank: str | None, kind: str, number: int, message: str
    ) -> None:
        key = (stream, rank, kind)
        if not (batches := self._batches.get(key)):
            if len(self._batches) >= MAX_SERIES:
                self.evidence.note(f"the batch lines of only {MAX_SERIES:,} ranks were kept")
                return
            if kind.startswith("engine") and kind != "engine 0":
                rank = f"DP{kind.split()[1]}"
            batches = self._batches[key] = Batches(stream, rank, kind, message)
        batches.add(number, stream.last_s, message)

    def _stream(self, wrapper: Unwrapped) -> Stream:
        source = wrapper.source
        if source and len(self.evidence.streams) >= MAX_STREAMS:
            self.evidence.note(f"sources past the first {MAX_STREAMS:,} were not told apart")
            source = ""
        if source not in self._streams:
            self._streams[source] = Stream(self._file, source[:200], wrapper.host[:200])
            self.evidence.streams.append(self._streams[source])
        return self._streams[source]


def _unwrap_prefix(prefix: str) -> tuple[Unwrapped, str]:
    """Also a pattern for the part that is of no known kind, by which to take it off other lines."""
    wrapper = unwrap(prefix)
    strange = wrapper.text and prefix[prefix.rfind(wrapper.text) :]
    if not strange or len(strange) > 120:
        return wrapper, ""
    return wrapper, re.sub(r"\d+", r"\\d++", re.escape(strange))


def _add_arguments(stream: Stream, line: Line, message: str) -> None:
    stream.starts.append(line)
    if len(stream.arguments) < 4:
        stream.arguments[message[:_MOST_ARGUMENT_CHARACTERS]] = None
    if role := _ROLE_ARGUMENT.search(message):
        stream.roles.add("prefill" if role[1] in ("prefill", "kv_producer") else "decode")
