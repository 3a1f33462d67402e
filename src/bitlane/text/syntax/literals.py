"""Values that are nearly JSON or Python, turned into JSON as they come. Gemma's strings have no escapes."""

import json
import re
from collections.abc import Callable

from bitlane.text.schemas import literal
from bitlane.text.syntax.base import PYTHON_WORDS, inside_string
from bitlane.text.syntax.scanner import Reading, Scanner

_TOKEN = (
    r""" (?:(?P<raw><\|"\|>)|(?P<quote>['"])|(?P<opener>[[({])|(?:, )?(?P<closer>[])}])"""
    r"|(?P<separator>:|,(?= [^])}\s]))"
    r"""|(?P<word>[^][(){},:'"\s][^][(){},:'"]{0,256})(?=(?P<next>[])},:])))"""
)
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|[nrtbf\\/'\"])"
_RAW_END = r'<\|"\|>'
_AFTER_ITEM = " [])},:]"


def read_literal(scanner: Scanner, send: Callable[[str], None], after: str = _AFTER_ITEM) -> Reading[bool]:
    """Returns whether it was whole. Quotes may be left unescaped, so one ends a string only before `after`."""
    closers: list[str] = []
    while token := (yield from scanner.take(_TOKEN)):
        if token["raw"] or token["quote"]:
            closing = rf"{token['quote']}(?={_AFTER_ITEM if closers else after})"
            if not (yield from _read_string(scanner, _RAW_END if token["raw"] else f"{_ESCAPE}|{closing}", send)):
                return False
        elif token["word"]:
            word = token["word"].strip()
            is_value = token["next"] != ":" and (word in PYTHON_WORDS or _NUMBER.fullmatch(word))
            send(PYTHON_WORDS.get(word, word) if is_value else literal(word))
        elif token["opener"]:
            opener, closer = "{}" if token["opener"] == "{" else "[]"
            closers.append(closer)
            send(opener)
        elif closers:
            send(closers.pop() if token["closer"] else f"{token['separator']} ")
        else:
            return False
        if not closers:
            return True
    return False


def _read_string(scanner: Scanner, special: str, send: Callable[[str], None]) -> Reading[bool]:
    send('"')
    while found := (yield from scanner.until(special, lambda text: send(inside_string(text)))):
        if not (escape := found[0]).startswith("\\"):
            send('"')
            return True
        if escape[1] in "xU":
            send(json.dumps(chr(int(escape[2:], 16)))[1:-1])
        else:
            send("'" if escape[1] == "'" else escape)
    return False
