import pytest

from bitlane.errors import BitlaneError
from bitlane.text.stream import TextStream


@pytest.mark.parametrize(
    ("ids", "stop", "pieces", "stopped"),
    [
        ("é😀".encode(), (), ["", "é", "", "", "", "😀", ""], False),
        (b"\xffa\xc3", (), ["\ufffd", "a", "", "\ufffd"], False),
        (b"aENDb", ["END"], ["a", "", "", "", "", ""], True),
        (b"ENxE", ["END"], ["", "", "ENx", "", "E"], False),
        (b"aaab", ["aab"], ["", "", "a", "", ""], True),
        (b"DEND", "END", ["D", "", "", "", ""], True),
        ("aé".encode(), ["x", "é"], ["a", "", "", ""], True),
    ],
    ids=["characters", "invalid", "stop", "false-start", "overlap", "bare-string", "stop-in-two-tokens"],
)
def test_each_token_gives_what_it_settles(tokenizer, ids, stop, pieces, stopped):
    stream = TextStream(tokenizer, stop)
    assert [*map(stream.push, ids), stream.flush()] == pieces
    assert stream.stopped == stopped


def test_the_first_stop_inside_a_token_wins(tokenizer):
    (token,) = tokenizer.encode(" the")
    assert TextStream(tokenizer, ["e", "h"]).push(token) == " t"


@pytest.mark.parametrize("stop", [[""], [3], 3, b"x"])
def test_bad_stop_strings(tokenizer, stop):
    with pytest.raises(BitlaneError, match="stop is"):
        TextStream(tokenizer, stop)
