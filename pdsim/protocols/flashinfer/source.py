"""Names and quotes the lines of an include tree."""

import posixpath
from collections.abc import Iterable
from functools import cache

from pdsim.importers.kernels.compile import HEADERS, include_tree
from pdsim.protocols.ptx.parse import Frames, Line
from pdsim.scenario.allreduce import AllReduceScenario

_WIDEST_GAP = 12  # lines with no instruction, within one span


class Source:
    def __init__(self, keys: AllReduceScenario) -> None:
        self.tree = include_tree(keys)
        self._header = HEADERS[keys.kernel_family]
        self._lines = cache(self._read)

    def own(self, frames: Frames) -> Frames:
        """Those in the kernels' own header, and not in the vector types that it uses."""
        return tuple(line for line in frames if line.file == self._header) or frames[-1:]

    def describe(self, frames: Frames) -> str:
        """The innermost line, and the calls that led to it."""
        own = self.own(frames)
        if not own:
            return "a line outside the tree"
        callers = ", ".join(str(line.number) for line in reversed(own[:-1]))
        return f"{own[-1]} (via {callers})" if callers else str(own[-1])

    def spans(self, lines: Iterable[Line]) -> str:
        """The stretches of the kernels' own header that hold these lines."""
        spans: list[list[int]] = []
        for number in sorted(line.number for line in lines if line.file == self._header):
            if spans and number - spans[-1][-1] <= _WIDEST_GAP:
                spans[-1][1:] = [number]
            else:
                spans.append([number])
        listed = ", ".join("-".join(map(str, span)) for span in spans)
        return f"lines {listed} of {posixpath.basename(self._header)}"

    def quote(self, line: Line) -> str:
        text = "".join(self._lines(line.file)[line.number - 1 : line.number])
        return f"{line}: {text.strip()}"

    def _read(self, file: str) -> list[str]:
        try:
            return (self.tree / file).read_text(errors="replace").split("\n")
        except OSError:
            return []
