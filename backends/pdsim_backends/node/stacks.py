"""Stacks for findings, without the frames of this package's plumbing."""

import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from pdsim.core.events import Crashed
from pdsim.core.stacks import describe_frames

_OURS = Path(__file__).parents[1]
_PLUMBING = (
    str(Path(traceback.__file__).with_name("asyncio")),
    str(Path(traceback.__file__).with_name("concurrent")),
    "<frozen runpy>",
    *(str(_OURS / folder) for folder in ("node", "groups/host_group", "launch", "worker")),
)


def task_stack(coroutine: Any) -> tuple[str, ...]:
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return _lines(frames)


def thread_stack(frame: FrameType) -> tuple[str, ...]:
    return _lines(reversed(list(traceback.walk_stack(frame))))


def crash_of(error: BaseException) -> Crashed:
    stack = _lines(traceback.walk_tb(error.__traceback__))
    return Crashed(f"{type(error).__name__}: {error}", stack)


def _lines(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, ...]:
    return describe_frames(
        (frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in frames
        if not frame.f_code.co_filename.startswith(_PLUMBING)
    )
