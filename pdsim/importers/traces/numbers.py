"""Numbers as spreadsheets in any locale write them."""

import re

from pdsim.core.limits import MAX_TOKENS
from pdsim.core.problems import shown

_SPACING = re.compile("(?<=[0-9])[ _'\u2019\u00a0\u202f](?=[0-9]{3}(?![0-9]))")
_SPELLINGS = {
    decimal: re.compile(
        rf"[-+]?(?=[{decimal}]?[0-9])([0-9]*|[1-9][0-9]{{0,2}}([{grouping}][0-9]{{3}})+)"
        rf"([{decimal}][0-9]*)?([eE][-+]?[0-9]+)?"
    )
    for decimal, grouping in (".,", ",.")
}


class Numbers:
    """`1,234` has two readings. The file's other numbers decide which, or else it is refused.

    A failure is a ValueError that words the cause.
    """

    def __init__(self, usual_mark: str) -> None:
        self._usual_mark = usual_mark
        self._marks_seen: set[str] = set()

    def tokens(self, text: str) -> int:
        count = int(text) if len(text) < 16 and text.isdecimal() else int(self.number(text, True))
        if not 0 <= count <= MAX_TOKENS:
            raise ValueError(f"{shown(text)} is not a token count from 0 to {MAX_TOKENS:,}")
        return count

    def number(self, text: str, is_whole: bool = False) -> float:
        readings = _readings(text)
        if not readings:
            raise ValueError(f"{shown(text)} is not a number" if text.strip() else "it is empty")
        if len(readings) == 1:
            self._marks_seen.update(readings)
        values = set(readings.values())
        value = values.pop() if len(values) == 1 else readings[self._mark_for(text, is_whole)]
        if is_whole and not value.is_integer():
            raise ValueError(f"{shown(text)} is not a whole number")
        return value

    def _mark_for(self, text: str, is_whole: bool) -> str:
        if len(self._marks_seen) == 1:
            return next(iter(self._marks_seen))
        is_grouped_count = is_whole and self._usual_mark not in text
        is_plain = self._usual_mark == "." and "," not in text
        if not self._marks_seen and (is_grouped_count or is_plain):
            if is_grouped_count:
                self._marks_seen.add(self._usual_mark)
            return self._usual_mark
        readings = _readings(text)
        raise ValueError(
            f"{shown(text)} could be {readings['.']:g} or {readings[',']:g}; save the file with "
            "commas between columns, decimal points and no thousands separators"
        )


def is_number(text: str) -> bool:
    return bool(_readings(text))


def _readings(text: str) -> dict[str, float]:
    """Its value under each decimal mark that it could have."""
    if len(text) > 64:
        return {}
    text = _SPACING.sub("", text.strip())
    return {
        decimal: float(text.replace(grouping, "").replace(decimal, "."))
        for decimal, grouping in (".,", ",.")
        if _SPELLINGS[decimal].fullmatch(text)
    }
