"""What commands print: the result on stdout, and progress on stderr."""

import codecs
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, NoReturn, Self, TextIO

import typer

from pdsim.core.errors import InputError
from pdsim.core.findings import Verdict, exit_status
from pdsim.report.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress


_reserved: list[TextIO] = []
_AS_IN_JSON = "pdsim-json"


def _escape_as_in_json(error: UnicodeError) -> tuple[str, int]:
    """For what the terminal's encoding lacks. Python's own escapes are not valid in JSON."""
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error(_AS_IN_JSON, _escape_as_in_json)


@contextmanager
def reserve_stdout() -> Iterator[None]:
    """For `show` alone. Whatever else prints, such as a patch, goes to stderr."""
    _reserved.append(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _reserved.pop()


def show(text: str) -> None:
    """A reader that has gone away, such as `head`, is no error; a full disk is."""
    stdout = _reserved[0] if _reserved else sys.stdout
    encoding = stdout.encoding or "utf-8"
    text = text.rstrip("\n").encode(encoding, _AS_IN_JSON).decode(encoding)
    try:
        print(text, file=stdout, flush=True)
    except OSError as error:
        give_up(stdout)
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"cannot write the standard output: {error.strerror}") from None


def say(step: str) -> None:
    """Progress, or an error. A log on a full disk stops no work and changes no exit status."""
    try:
        print(printable(step), file=sys.stderr, flush=True)
    except OSError:
        give_up(sys.stderr)


def give_up(stream: TextIO) -> None:
    """Otherwise Python tries the rest again as it exits, and complains."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def exit_with(verdict: Verdict) -> NoReturn:
    raise typer.Exit(exit_status(verdict))


class ProgressBar:
    """Shown on a terminal only, and gone once closed."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._progress: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def callback(self) -> Callable[[int, int | None], None] | None:
        """Takes how many are done and the total. None where there is nobody to show it to."""
        return self._update if sys.stderr.isatty() else None

    def close(self) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None

    def _update(self, done: int, total: int | None) -> None:
        if self._progress is None:
            if done == total:
                return
            self._progress = self._start()
        self._progress.update(self._progress.task_ids[0], completed=done, total=total)

    def _start(self) -> "Progress":
        from rich import progress
        from rich.console import Console

        bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            self._unit,
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        bar.add_task("")
        bar.start()
        return bar
