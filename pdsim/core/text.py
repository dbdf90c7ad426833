"""Opens a text file however it was saved: gzipped or not, in UTF-8, UTF-16 or UTF-32."""

import codecs
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO, cast

from pdsim.core.errors import InputError
from pdsim.core.limits import MAX_DOCUMENT_BYTES
from pdsim.core.problems import closest

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = (
    (b"PK\x03\x04", "a zip archive or a spreadsheet; unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "a spreadsheet; save it as CSV"),
    (b"PAR1", "a Parquet file; export it as CSV"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it, or use gzip"),
    (b"\xfd7zXZ", "compressed with xz; unpack it, or use gzip"),
    (b"BZh9", "compressed with bzip2; unpack it, or use gzip"),
    (b"version https://git-lfs", "a Git LFS pointer; fetch the data with `git lfs pull`"),
)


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
        with ExitStack() as stack:
            raw = stack.enter_context(open(path, "rb"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                import gzip

                raw = cast(io.BufferedReader, stack.enter_context(gzip.GzipFile(fileobj=raw)))
            head = raw.peek(32)
            for magic, what in _NOT_TEXT:
                if head.startswith(magic):
                    raise InputError(f"{path}: this is {what}")
            # A stray byte of a legacy code page can only spoil a title or a comment: in a number
            # or a key, its replacement is refused.
            yield io.TextIOWrapper(raw, _encoding(head), errors="replace")
    except FileNotFoundError:
        raise InputError(f"{path}: no such file{_neighbour(path)}") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(
            f"{path}: cannot be read: {getattr(error, 'strerror', 0) or error}"
        ) from None


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if len(head) >= 2 and (head[0] == 0) != (head[1] == 0):
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def _neighbour(path: Path) -> str:
    try:
        match = closest(path.name, (file.name for file in path.parent.iterdir()))
    except (OSError, ValueError):
        return ""
    return f"; did you mean {match}?" if match and match != path.name else ""
