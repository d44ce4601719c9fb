"""Reading the files that users name."""

import bz2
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


@pytest.mark.parametrize("text", ["BZh", "BZh is text\nx", "BZh0"])
def test_text_may_begin_almost_as_bzip2_does(tmp_path, text):
    (path := tmp_path / "log").write_text(text)
    assert text_files.read(path) == text


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("cut", [1, 2])
def test_a_byte_order_mark_may_be_split_between_compressed_members(tmp_path, compress, encoding, cut):
    content = "\ufeffé\nb".encode(encoding)
    (path := tmp_path / "log").write_bytes(compress(content[:cut]) + compress(content[cut:]))
    assert text_files.read(path) == "é\nb"
