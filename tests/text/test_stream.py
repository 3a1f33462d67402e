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


@pytest.mark.parametrize(
    ("reply", "stop", "shown", "stopped"),
    [
        ("a<|im_start|>b", "<|im_start|>", "a", True),
        ("a<|im_start|>user", "<|im_start|>us", "a", True),
        ("a\n<s>b", "\n<s>", "a", True),
        ("a<|im_start|>ub<|im_start|>", "<|im_start|>us", "aub", False),
        ("a<|im_start|>b", "start", "ab", False),
        ("a<s>b", "ab", "", True),
        ("a<think>b", "<think>b", "a", True),
    ],
)
def test_stop_strings_with_control_tokens(tokenizer, reply, stop, shown, stopped):
    stream = TextStream(tokenizer, ["never", stop])
    assert "".join([*map(stream.push, tokenizer.encode(reply)), stream.flush()]) == shown
    assert stream.stopped_by == (stop if stopped else None)


def test_a_control_token_that_is_spelled_out_stops_too(tokenizer):
    assert "".join(map(TextStream(tokenizer, "<s>").push, b"a<s>b")) == "a"


def test_none_is_no_stop(tokenizer):
    assert TextStream(tokenizer, None).push(ord("a")) == "a"
