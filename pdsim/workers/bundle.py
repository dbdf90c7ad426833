"""Takes a user's files to a worker on another machine.

They are unpacked under a temporary root, at their own absolute paths. So a path is moved there by
putting the root before it, and moved back by taking the root out again.
"""

import io
import os
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from pdsim.core.errors import InputError
from pdsim.core.limits import MAX_SHIPPED_BYTES
from pdsim.scenario.models.hub import CONFIG_FILES

_SAMPLE_BYTES = 2**20


@dataclass(frozen=True)
class FileBundle:
    contents: dict[str, bytes]
    too_large: dict[str, str]  # each must be at the same path on the worker, with this stamp

    @classmethod
    def of(cls, paths: Iterable[str]) -> "FileBundle":
        contents, too_large = {}, {}
        for path in paths:
            try:
                if os.path.getsize(path) > MAX_SHIPPED_BYTES:
                    too_large[path] = stamp(path)
                else:
                    contents[path] = Path(path).read_bytes()
            except OSError as error:
                raise InputError(f"cannot read {path}: {error.strerror}") from None
        return cls(contents, too_large)

    def unpack(self, root: str, value: object) -> Any:
        """Writes the files, and gives the value with its paths pointing at them."""
        for path, expected in self.too_large.items():
            if not os.path.isfile(path) or stamp(path) != expected:
                raise InputError(
                    f"{path} is past the {MAX_SHIPPED_BYTES >> 20} MiB that are sent to a cluster, "
                    "and a worker has no such file; copy it to that path on every worker"
                )
        for path, content in self.contents.items():
            Path(root + path).parent.mkdir(parents=True, exist_ok=True)
            Path(root + path).write_bytes(content)

        def moved(text: str) -> str:
            # A file, a class in one, or a model's folder.
            names = (text, text.rpartition(":")[0], *(os.path.join(text, n) for n in CONFIG_FILES))
            return root + text if any(name in self.contents for name in names) else text

        return _with_texts(value, moved)


def moved_back(root: str, value: object) -> Any:
    return _with_texts(value, lambda text: text.replace(root, ""))


def stamp(path: str) -> str:
    """A hash of the file; of a large one, of its size and both its ends."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        if size <= MAX_SHIPPED_BYTES:
            return sha256(file.read()).hexdigest()
        head = file.read(_SAMPLE_BYTES)
        file.seek(max(0, size - _SAMPLE_BYTES))
        return sha256(b"%d " % size + head + file.read()).hexdigest()


def _with_texts(value: object, change: Callable[[str], str]) -> Any:
    """A deep copy in which every string has been changed. Pickle knows how to walk anything."""

    class Writer(pickle.Pickler):
        def persistent_id(self, part: object) -> bytes | None:
            if type(part) is str and (changed := change(part)) != part:
                return os.fsencode(changed)
            return None

    class Reader(pickle.Unpickler):
        def persistent_load(self, changed: bytes) -> str:
            return os.fsdecode(changed)

    buffer = io.BytesIO()
    Writer(buffer).dump(value)
    return Reader(io.BytesIO(buffer.getvalue())).load()
