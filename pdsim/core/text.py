"""Opens a text file however it was saved: compressed or not, in UTF-8, UTF-16 or UTF-32."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from json import detect_encoding
from pathlib import Path
from typing import Any, TextIO

from xopen import xopen

from pdsim.core.errors import InputError
from pdsim.core.limits import MAX_DOCUMENT_BYTES
from pdsim.core.problems import closest

_REFUSED = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    b"PAR1": "a Parquet file; export it as CSV",
    b"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
}
# Each decompressor has an error of its own for damaged data, with no common base.
_DECOMPRESSORS = ("zlib", "isal", "igzip", "lzma", "zstd")


def read_text(path: Path) -> str:
    with open_text(path) as file:
        text = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(text) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_DOCUMENT_BYTES // 2**20} MiB")
    return text


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Every kind of line ending reads as a newline. A failure while reading is an InputError."""
    try:
        if "\0" in str(path):
            raise FileNotFoundError
        # By descriptor, so that xopen goes by the content and not by the name.
        with open(path, "rb") as named, open(named.fileno(), "rb", closefd=False) as stored:
            content: Any = xopen(stored, "rb", threads=0)
            head = content.peek(32)
            for start, what in _REFUSED.items():
                if head.startswith(start):
                    raise InputError(f"{path}: this is {what}")
            # A stray byte of a legacy code page can only spoil a title or a comment: in a number
            # or a key, its replacement is refused.
            with io.TextIOWrapper(content, detect_encoding(head), errors="replace") as text:
                yield text
    except FileNotFoundError:
        raise InputError(f"{path}: no such file{_neighbour(path)}") from None
    except Exception as error:
        is_damage = any(name in type(error).__module__ for name in _DECOMPRESSORS)
        if not is_damage and not isinstance(error, OSError | EOFError | UnicodeError):
            raise
        raise InputError(
            f"{path}: cannot be read: {getattr(error, 'strerror', 0) or error}"
        ) from None


def _neighbour(path: Path) -> str:
    try:
        match = closest(path.name, (file.name for file in path.parent.iterdir()))
    except (OSError, ValueError):
        return ""
    return f"; did you mean {match}?" if match and match != path.name else ""
