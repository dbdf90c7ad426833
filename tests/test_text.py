import bz2
import gzip
import lzma
import os
from pathlib import Path

import pytest

from pdsim.core.errors import InputError
from pdsim.core.text import open_text, read_text

TEXT = "".join(f"{number * number},é\n" for number in range(3000))
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]
PACKERS = [gzip.compress, bz2.compress, lzma.compress]


@pytest.mark.parametrize("pack", [bytes, *PACKERS])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_content_decides_and_not_the_name(tmp_path, encoding, pack):
    path = tmp_path / "trace.gz"
    path.write_bytes(pack(TEXT.replace("\n", "\r\n").encode(encoding)))
    with open_text(path) as file:
        assert file.read(10_000) == TEXT[:10_000]
        file.seek(0)
        assert file.read() == TEXT


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_pipe_is_read_once(pack):
    reader, writer = os.pipe()
    os.write(writer, pack(TEXT[:100].encode()))
    os.close(writer)
    assert read_text(Path(f"/dev/fd/{reader}")) == TEXT[:100]
    os.close(reader)


@pytest.mark.parametrize("pack", [*PACKERS, lambda content: b"\x28\xb5\x2f\xfd" + content])
@pytest.mark.parametrize("rest", [b"", b"\xff" * 5000])
def test_a_damaged_archive_is_bad_input(tmp_path, pack, rest):
    (tmp_path / "trace").write_bytes(pack(TEXT.encode())[:40] + rest)
    with pytest.raises(InputError, match="trace: cannot be read"):
        read_text(tmp_path / "trace")


def test_a_readers_own_error_is_not_blamed_on_the_file():
    with pytest.raises(KeyError), open_text(Path(__file__)):
        raise KeyError
