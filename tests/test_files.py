import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdsim.core.errors import InputError
from pdsim.core.files import atomic_writer, prepare_folder, write_atomic, write_new


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_an_interrupted_write_leaves_the_old_file_and_no_other(tmp_path):
    write_atomic(tmp_path / "a", "old")
    with pytest.raises(KeyboardInterrupt), atomic_writer(tmp_path / "a") as file:
        file.write("new")
        file.flush()
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"a": "old"}


@pytest.mark.parametrize("write", [write_atomic, write_new])
def test_a_full_disk_is_reported_and_loses_nothing(tmp_path, monkeypatch, write):
    write(tmp_path / "a", "old")
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(InputError, match="the disk is full"):
        write(tmp_path / "a", "new")
    assert contents(tmp_path) == {"a": "old"}


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("real")
    write_atomic(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == "text"


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_write_new_reuses_an_equal_file_and_spares_another(tmp_path, monkeypatch, has_hard_links):
    if not has_hard_links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    names = [write_new(tmp_path / "c.yaml", text).name for text in "abab"]
    assert names == ["c.yaml", "c-2.yaml"] * 2
    assert contents(tmp_path) == {"c.yaml": "a", "c-2.yaml": "b"}


def test_racing_writers_each_keep_their_text(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda n: write_new(tmp_path / "c", str(n)), range(16)))
    assert [path.read_text() for path in paths] == [str(n) for n in range(16)]


def test_a_folder_that_cannot_take_the_output_is_refused(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    with pytest.raises(InputError, match="a file stands where a folder is needed"):
        prepare_folder(tmp_path / "file" / "out")
    with pytest.raises(InputError, match="it is a folder"):
        prepare_folder(tmp_path, ["folder"])
    with pytest.raises(InputError, match="it is an input"):
        prepare_folder(tmp_path, ["file"], [str(tmp_path / "file")])


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="a device or a pipe"):
        prepare_folder(tmp_path, ["pipe"])
    with pytest.raises(InputError, match="a device or a pipe"):
        write_atomic(tmp_path / "pipe", "text")
    assert (tmp_path / "pipe").is_fifo()
