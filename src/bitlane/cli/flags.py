"""Reading a command line as llama.cpp's programs do, where each flag is one whole word.

Left alone, the parser would take `-fa` for `-f a`. So each word is looked up first: among the command's own flags, and
then among those of llama.cpp, which are dropped if they change nothing here and otherwise refused by name.
"""

import difflib
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from typer import Exit
from typer.core import TyperCommand

import bitlane
from bitlane.cli import llama_flags
from bitlane.errors import BitlaneError

# What may follow a switch: llama-bench gives each a list of values, and `-fa` has had both forms.
_SWITCH_VALUE = re.compile(r"(?:(?:on|off|auto|true|false|0|1)(?:,|$))+")


class BadFlag(BitlaneError):
    pass


class WholeWordCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = [param for param in self.get_params(ctx) if param.param_type_name == "option"]
        own = {name: not option.is_flag for option in options for name in (*option.opts, *option.secondary_opts)}
        return super().parse_args(ctx, list(_own_words(deque(args), own, f"`{self.name}`")))


def show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"bitlane {bitlane.__version__}")
        raise Exit


def require_one(flag: str, value: str | None, other_flag: str, other_value: str | None) -> None:
    if value is not None and other_value is not None:
        raise BitlaneError(f"both {flag} and {other_flag} are given, for the same thing; give one of them")


def _own_words(words: deque[str], takes_value: Mapping[str, bool], command: str) -> Iterator[str]:
    while words:
        word = words.popleft()
        if word == "--":
            yield from (word, *words)
            return
        if word == "-" or not word.startswith("-"):
            yield word
            continue
        flag, value = _parts(word, takes_value)
        if flag not in takes_value:
            yield from _foreign(flag, value, words, takes_value, command)
        elif value is not None:
            if not takes_value[flag]:
                raise BadFlag(f"{flag} takes no value; give it alone")
            yield from (flag, value)
        else:
            yield from (flag, words.popleft()) if takes_value[flag] and words else [flag]


def _parts(word: str, takes_value: Mapping[str, bool]) -> tuple[str, str | None]:
    """A value may follow `=`, and a number may follow a single letter, as in `-t8`."""
    if takes_value.get(word[:2]) and re.match(r"-?[0-9]", word[2:]):
        return word[:2], word[2:]
    flag, has_value, value = word.partition("=")
    return flag.replace("_", "-"), value if has_value else None


def _foreign(flag: str, value: str | None, rest: deque[str], own: Mapping[str, bool], command: str) -> list[str]:
    """The command's own words for it."""
    show_version(flag == "--version")
    if flag in llama_flags.HARMLESS_SWITCHES:
        if value is None and rest and _SWITCH_VALUE.fullmatch(rest[0]):
            rest.popleft()
        return []
    if flag in llama_flags.HARMLESS_VALUES:
        if value is None and rest and not re.match("--?[a-z]", rest[0]):
            value = rest.popleft()
        if value is None:
            if flag not in llama_flags.SWITCHES_BUT_IN_BENCH:
                raise BadFlag(f"{flag} lacks its value; give one")
        elif re.fullmatch(llama_flags.HARMLESS_VALUES[flag], value, re.DOTALL):
            return []
        elif flag in llama_flags.PLACEMENT and llama_flags.EXPERTS_ON_CPU.fullmatch(value):
            return ["--cpu-moe"]
    given = flag if value is None or flag not in llama_flags.HARMLESS_VALUES else f"{flag} {value:.60}"
    if nearest := llama_flags.NEAREST.get(flag):
        if not nearest.startswith("-") or nearest in own:
            raise BadFlag(f"{given} is not implemented; the nearest is {nearest}")
    elif len(flag) > 4 and (alike := difflib.get_close_matches(flag, own, 1, 0.7)):  # short ones all look alike
        raise BadFlag(f"{command} has no {given}; the nearest is {alike[0]}, and -h lists all")
    raise BadFlag(f"{command} has no {given}; leave it out, or see -h")
