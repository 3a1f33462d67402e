"""A sequence as the scheduler sees it."""

import hashlib
import math
from array import array
from dataclasses import dataclass, field

from bitlane.ops.batch import FRESH, PAGE

# How many tokens a sequence may be ahead of its reader before others come first, and before it waits.
ATTENDED_LEAD, LONGEST_LEAD = 16, 256


@dataclass(eq=False, kw_only=True)
class Sequence:
    tokens: list[int]  # the prompt, and then the reply so far
    limit: int  # it ends with this many tokens
    repeatable: bool = False  # it takes only what prefill made, and decode reads all of its reply
    resumes: bool = True  # else it reads every token itself
    prompt_length: int = 0  # by default, all the tokens that it starts with
    taken: float = math.inf  # the tokens that its reader has had
    awaits_token: bool = False  # a device is choosing the next
    is_followed: bool = True  # a drafter, if there is one, has read all of it too

    # The rest is the scheduler's.
    age: int = -1  # until it is added
    read: int = 0  # tokens that are in its pages and its state
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)
    state: int = FRESH
    borrowed: list[int] = field(default_factory=list)  # other slots that the step under way uses
    only_prefilled: bool = True  # all that is in its pages and state
    resumed: int = 0  # tokens that it found in the prefix cache
    fork: int = 0  # where it left an earlier prompt
    was_set_aside: bool = False
    _digests: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.given_length = len(self.tokens)
        self.prefill_length = self.prompt_length = self.prompt_length or self.given_length
        self.to_read = max(self.given_length, self.limit - 1)  # nothing follows the last token of a reply

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaits_token

    @property
    def is_attended(self) -> bool:
        return len(self.tokens) - self.taken < ATTENDED_LEAD

    def digest(self, length: int) -> bytes:
        """Names the first `length` tokens, which are whole pages."""
        digests = self._digests
        while (start := len(digests) * PAGE) < length:
            page = array("i", self.tokens[start : start + PAGE]).tobytes()
            digests.append(hashlib.blake2b(b"".join([*digests[-1:], page]), digest_size=32).digest())
        return digests[length // PAGE - 1]
