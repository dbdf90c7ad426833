"""Where a task stands, in the words of a finding."""

from collections.abc import Iterable
from pathlib import Path
from traceback import extract_tb
from typing import Any

_PACKAGE = Path(__file__).parents[1]
# Frames of the world say nothing about the scheduler's bug.
_PLUMBING = tuple(
    str(_PACKAGE / path) for path in ("sim", "faults", "shortcuts", "engine/nodes", "patches/watch")
)


def coroutine_stack(coroutine: Any) -> tuple[str, ...]:
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        coroutine = coroutine.cr_await
    return describe_frames(frames)


def error_stack(error: BaseException) -> tuple[str, ...]:
    return describe_frames(
        (f.filename, f.lineno or 0, f.name) for f in extract_tb(error.__traceback__)
    )


def describe_frames(frames: Iterable[tuple[str, int, str]]) -> tuple[str, ...]:
    return tuple(
        f"{_shorten(file)}:{line} in {function}"
        for file, line, function in frames
        if not file.startswith(_PLUMBING)
    )


def _shorten(file: str) -> str:
    # The same on every machine, since a crash's stack goes into the digest.
    path = Path(file)
    return path.relative_to(_PACKAGE.parent).as_posix() if _PACKAGE in path.parents else path.name
