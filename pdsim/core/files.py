"""Writes output so that nothing is lost: a file is either as it was, or complete."""

import errno
import filecmp
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from pathlib import Path
from typing import TextIO

from pdsim.core.errors import InputError

# Inside `together`: each finished draft, and the path that it is for.
_held: ContextVar[list[tuple[Path, Path]] | None] = ContextVar("held", default=None)


def prepare_folder(folder: Path, names: Iterable[str] = (), inputs: Iterable[object] = ()) -> None:
    """Makes the folder and proves that it takes these files, before a long run depends on it.

    None of them may be one of the paths among `inputs`.
    """
    paths = [folder / name for name in names]
    for path in paths:
        _refuse_special(path)
    with _reporting(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\0")
        precious = {
            os.path.realpath(path) for path in inputs if isinstance(path, str | os.PathLike)
        }
        for path in paths:
            if path.is_dir():
                raise InputError(f"cannot write {path}: it is a folder; choose another --out")
            if os.path.realpath(path) in precious:
                raise InputError(f"cannot write {path}: it is an input; choose another --out")


@contextmanager
def atomic_writer(path: Path) -> Iterator[TextIO]:
    """The file takes its name only once the body has ended and the text is on the disk."""
    _refuse_special(path)
    with _reporting(path), _draft_beside(Path(os.path.realpath(path))) as (draft, file):
        yield file
        _settle(file)
        if (held := _held.get()) is None:
            os.replace(draft, os.path.realpath(path))
        else:
            held.append((draft.rename(draft.with_suffix(".held")), path))


@contextmanager
def together() -> Iterator[None]:
    """No file written inside takes its name until all can, so a folder never mixes two runs."""
    if _held.get() is not None:
        yield
        return
    held: list[tuple[Path, Path]] = []
    token = _held.set(held)
    try:
        yield
        for draft, path in held:
            with _reporting(path):
                os.replace(draft, os.path.realpath(path))
    finally:
        _held.reset(token)
        for draft, _ in held:
            with suppress(OSError):
                draft.unlink()


def write_atomic(path: Path, text: str) -> None:
    with atomic_writer(path) as file:
        file.write(text)


def write_new(path: Path, text: str) -> Path:
    """Never replaces a different file: tries name-2, name-3 and so on. Returns the path used."""
    with _reporting(path), _draft_beside(path) as (draft, file):
        file.write(text)
        _settle(file)
        for number in count(1):
            target = path if number == 1 else path.with_stem(f"{path.stem}-{number}")
            if _claim(target, draft) or (
                target.is_file() and filecmp.cmp(draft, target, shallow=False)
            ):
                break
    return target


def _refuse_special(path: Path) -> None:
    """A rename would put a plain file in the place of /dev/null, or of a pipe."""
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise InputError(f"cannot write {path}: it is a device or a pipe; name a file")


def _claim(target: Path, draft: Path) -> bool:
    """Gives the draft this name if nobody has it, even with other processes trying."""
    try:
        try:
            os.link(draft, target)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
                raise
            target.touch(exist_ok=False)  # a file system without hard links
            os.replace(draft, target)
    except FileExistsError:
        return False
    return True


@contextmanager
def _draft_beside(path: Path) -> Iterator[tuple[Path, TextIO]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.parent / f".pdsim-{os.urandom(8).hex()}.tmp"
    try:
        with open(draft, "x", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield draft, file
    finally:
        with suppress(OSError):
            draft.unlink()


def _settle(file: TextIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = "the disk is full; free some space or write elsewhere"
        elif error.errno in (errno.EEXIST, errno.ENOTDIR):
            cause = "a file stands where a folder is needed; write elsewhere"
        else:
            cause = f"{error.strerror or error}; write elsewhere"
        raise InputError(f"cannot write {path}: {cause}") from None
