"""Reading the files that users name."""

import gzip
import lzma
import sys

import pytest
from xopen import xopen

from solvent.core import text_files


@pytest.mark.parametrize("name", ["log", "log.gz", "log.bz2"])
@pytest.mark.parametrize("compression", ["gz", "bz2", "xz", "zst", None])
def test_the_content_decides_the_compression(tmp_path, name, compression):
    with xopen(tmp_path / "draft", "wb", threads=0, format=compression) as file:
        file.write("\ufeffé\r\nb".encode("utf-16-be"))
    assert list(text_files.pieces((tmp_path / "draft").rename(tmp_path / name))) == ["é\r\n", "b"]


def test_a_python_without_lzma_reads_gzip_and_explains_xz(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xopen", None)
    (path := tmp_path / "log").write_bytes(gzip.compress(b"a"))
    assert text_files.read(path) == "a"
    path.write_bytes(lzma.compress(b"a"))
    with pytest.raises(text_files.ContentError, match="lacks bz2 or lzma"):
        text_files.read(path)
