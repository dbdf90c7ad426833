"""Tells a crash of vLLM from a failure of the stand-ins, which is never a finding."""

import traceback
from collections.abc import Iterable
from types import FrameType

from pdsim.core.errors import InputError
from pdsim.core.events import Crashed

_PACKAGE = "/vllm/"


class SimulatedError(Exception):
    """A stand-in raises it where the real thing would fail too."""


def vllm_frames(frames: Iterable[tuple[FrameType, int]]) -> list[tuple[str, int, str]]:
    """The path is the same in every tree."""
    return [
        (file[file.rindex(_PACKAGE) + 1 :], line, frame.f_code.co_name)
        for frame, line in frames
        if _PACKAGE in (file := frame.f_code.co_filename)
        and frame.f_globals.get("__name__", "").startswith("vllm")
    ]


def described(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, ...]:
    return tuple(f"{file}:{line} in {name}" for file, line, name in vllm_frames(frames))


def as_crash(error: BaseException, is_starting: bool) -> Crashed:
    """Raises InputError unless the error is vLLM's own."""
    told = "".join(traceback.format_exception(error, limit=-4, chain=False)).rstrip()
    if isinstance(error, InputError):
        raise error
    if is_starting:
        raise InputError(f"vLLM did not start; check the scenario's engine_args:\n{told}")
    frames = list(traceback.walk_tb(error.__traceback__))
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    innermost = next(name for name in reversed(modules) if name.startswith(("vllm", "pdsim")))
    if innermost.startswith("pdsim") and not isinstance(error, SimulatedError):
        raise InputError(f"this vLLM needs more than pdsim's stand-ins give it:\n{told}")
    return Crashed(f"{type(error).__name__}: {error}", described(frames))
