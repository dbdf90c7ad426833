"""The options that only a search of an outside engine has."""

import os
from dataclasses import dataclass, replace
from typing import Self

from pdsim.backends.engines import ENGINES
from pdsim.core.result import RunOptions
from pdsim.search.results import FoundBug

_MaybePath = str | os.PathLike[str] | None


@dataclass(frozen=True)
class EngineOptions:
    python: str | None = None
    path: str | None = None
    against_path: str | None = None
    logs: str | None = None

    @classmethod
    def of(cls, python: str | None, path: _MaybePath, base: _MaybePath, out: _MaybePath) -> Self:
        path, base = (None if each is None else os.fspath(each) for each in (path, base))
        return cls(python, path, base, None if out is None else os.path.join(out, "engine"))

    def added_to(self, options: RunOptions, backend: str) -> RunOptions:
        """The transport is named, since a replay may default to another."""
        return replace(
            options,
            transport=options.transport or ("memory" if backend in ENGINES else None),
            engine_python=self.python,
            engine_path=self.path,
            engine_logs=self.logs,
        )

    def to_replay(self, bug: FoundBug, options: RunOptions) -> RunOptions:
        is_on_base = self.against_path and bug.status == "fixed"
        return replace(options, engine_path=self.against_path) if is_on_base else options
