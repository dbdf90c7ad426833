"""Which lines of a patch ran."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from inspect import unwrap
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from pdsim.engine.parts import Part
from pdsim.patches.load import load_parts
from pdsim.scenario.schema import Scenario


class PatchLines:
    def __init__(self, mixins: Iterable[type[Part]]) -> None:
        self._unrun: dict[CodeType, set[int]] = {}
        for mixin in mixins:
            for member in vars(mixin).values():
                function = getattr(member, "__func__", getattr(member, "fget", member))
                if code := getattr(
                    unwrap(function) if callable(function) else None, "__code__", None
                ):
                    self._add(code)

    @classmethod
    def beyond(cls, scenario: Scenario, base: Scenario) -> "PatchLines":
        """For the patches that the base does not have too."""
        inherited = load_parts(base).mixins
        return cls(each for each in load_parts(scenario).mixins if each not in inherited)

    def not_run(self) -> list[str]:
        lines = {(code.co_filename, line) for code, unrun in self._unrun.items() for line in unrun}
        return [f"{Path(file).name}:{line}" for file, line in sorted(lines)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._on_call if self._unrun else previous)
        try:
            yield
        finally:
            sys.settrace(previous)

    def _add(self, code: CodeType) -> None:
        lines = {line for _, _, line in code.co_lines() if line and line != code.co_firstlineno}
        if lines:
            self._unrun[code] = lines
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._add(constant)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if frame.f_code in self._unrun else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if unrun := self._unrun.get(frame.f_code):
            unrun.discard(frame.f_lineno)
            if not unrun:
                del self._unrun[frame.f_code]
        return self._on_line
