"""Keeps users' text as text, wherever it is shown."""

import re
from collections.abc import Sequence

# Control characters, and those that reorder or break a line without showing.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out whatever a terminal would obey rather than show."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def csv_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """Lines of padded columns. `align` has a `<` or a `>` for each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)
        ).rstrip()
        for row in rows
    ]
