"""The two families of programs that a model runs."""

from enum import Enum, auto


class Family(Enum):
    """A row's family depends on its request alone, so a kernel that goes by it rounds the same in any company."""

    PREFILL = auto()  # reads prompts
    DECODE = auto()  # reads replies: a few rows from each of many sequences
