"""Checking a plan's arguments against the kernel's parameters, as kernels/common/signature.h shows them."""

import ctypes
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from bitlane.backends.steps import Argument
from bitlane.quants import Packed
from bitlane.tensor import Tensor

WORD = 8
# A word of a specimen, by its bytes up to the last mark. Eight bytes of an array are passed as one integer.
KINDS = {b"p": "pointer", b"f": "float", b"\1": "int8", b"\2": "int16", b"\4": "int32", b"\x08": "int64"}
KINDS[b"\1" * WORD] = "int64"
ShowParameter = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_bool)


class Parameter(NamedTuple):
    kinds: tuple[str | None, ...]  # of each word; None unless it holds one field, at its start
    is_list: bool  # a count, and then `kinds` so many times


@cache
def signature_of(library: ctypes.CDLL, entry: str) -> list[Parameter]:
    parameters = []

    def show(address: int, nbytes: int, is_list: bool) -> None:
        specimen = ctypes.string_at(address, nbytes)
        words = (specimen[at : at + WORD].rstrip(b"\0") for at in range(0, nbytes, WORD))
        parameters.append(Parameter(tuple(map(KINDS.get, words)), is_list))

    getattr(library, f"bl_signature_{entry}")(ShowParameter(show))
    return parameters


def check_arguments(
    kernel: str, parameters: Sequence[Parameter], arguments: Sequence[Argument], *, one_each: bool = False
) -> None:
    """A host kernel reads a run of words, however they are grouped. A GPU's must get `one_each` of its parameters."""
    left = deque(_fields("arguments", tuple(arguments)))

    def take(kind: str | None, place: str) -> Argument:
        if kind is None:
            raise TypeError(f"{kernel}: {place} does not hold exactly one field; give each one alignas(8)")
        if not left:
            raise TypeError(f"{kernel}: no argument is left for the {kind} in {place}")
        name, value = left.popleft()
        if one_each and not name.startswith(f"arguments[{index}]"):
            raise TypeError(f"{kernel}: {name} falls in {place}; pass each parameter as one argument")
        if not _fits(value, kind):
            raise TypeError(f"{kernel}: {name} is {value}, which does not fit the {kind} in {place}")
        return value

    for index, (kinds, is_list) in enumerate(parameters):
        count = take("int64", f"the count of parameter {index}") if is_list else 1
        assert isinstance(count, int)
        for _ in range(count):
            for word, kind in enumerate(kinds):
                take(kind, f"word {word} of parameter {index}")
    if left:
        raise TypeError(f"{kernel}: no parameter is left for {left[0][0]}")


def _fields(name: str, argument: Argument) -> Iterator[tuple[str, Argument]]:
    if isinstance(argument, tuple):
        for index, field in enumerate(argument):
            yield from _fields(f"{name}[{index}]", field)
    else:
        yield name, argument


def _fits(value: Argument, kind: str) -> bool:
    if kind == "pointer":  # an integer must be too large for a size: the address of something in a library
        return value is None or isinstance(value, (Tensor, Packed)) or (isinstance(value, int) and value >= 2**32)
    if kind == "float":
        return isinstance(value, float)
    bits = int(kind.removeprefix("int"))
    return isinstance(value, (int, np.integer, np.bool_)) and -(2 ** (bits - 1)) <= int(value) < 2**bits
