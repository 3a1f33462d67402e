import io

import pytest

from bitlane.errors import BitlaneError
from bitlane.text.prompts import MAX_BYTES, read_text

TEXT = "Hello\ncafé 你好 مرحبا\n\n"


@pytest.fixture(params=["file", "pipe"])
def read(request, tmp_path, monkeypatch):
    def read(data):
        if request.param == "pipe":
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), encoding="ascii"))
            return read_text("-")
        (tmp_path / "prompt").write_bytes(data)
        return read_text(tmp_path / "prompt")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_however_it_was_saved(read, encoding, ending):
    assert read(TEXT.replace("\n", ending).encode(encoding)) == TEXT
    assert read("".encode(encoding)) == ""


def test_what_is_refused(read):
    for data, cause in [
        (TEXT.encode("cp1252", "ignore"), "line 2 of .* is not UTF-8"),
        (TEXT.encode("utf-16"), "line 1 of .* is not UTF-8"),
        (b"a" * (MAX_BYTES + 1), "limit of 16 MiB"),
    ]:
        with pytest.raises(BitlaneError, match=cause):
            read(data)


def test_a_missing_file(tmp_path):
    with pytest.raises(BitlaneError, match="No such file"):
        read_text(tmp_path / "absent")
