"""Pages and recurrent states that later prompts may start from, under the digest of all the tokens up to their end."""

from collections import OrderedDict
from enum import Enum, auto
from typing import NamedTuple

from bitlane.engine.pool import Pool
from bitlane.engine.sequence import Sequence
from bitlane.ops.batch import FRESH, PAGE

WAYPOINT_SPACING, WAYPOINT_REACH = 512, 4096  # an edit within the reach reads at most the spacing again
WAYPOINTS = WAYPOINT_REACH // WAYPOINT_SPACING + 1


class Mark(Enum):
    """Why a state is kept. Each kind has its own queue, so that neither can drive the other out."""

    WAYPOINT = auto()  # at even distances
    LANDMARK = auto()  # where prompts part: near the end of a prompt or a reply, and where one left another


class Key(NamedTuple):
    digest: bytes
    only_prefilled: bool


class Match(NamedTuple):
    pages: list[int]  # to start from
    state: int  # the one after them
    only_prefilled: bool
    shared: int  # tokens that an earlier sequence had too, with or without a state


class PrefixCache:
    """It holds what it lists, and gives up the least recently used when the pools run out."""

    def __init__(self, pages: Pool, states: Pool | None) -> None:
        self.pages, self.states = pages, states
        self._page_at: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # pages that nothing else holds
        self._marked: dict[Mark, OrderedDict[Key, int]] = {mark: OrderedDict() for mark in Mark}

    def match(self, sequence: Sequence) -> Match:
        """The last token of the prefill is always read, for its logits."""
        kinds = (True,) if sequence.repeatable else (True, False)
        pages: list[int] = []
        resumed, state, only_prefilled, pages_prefilled = 0, FRESH, True, True
        for length in range(PAGE, sequence.prefill_length * sequence.resumes, PAGE):
            keys = [Key(sequence.digest(length), kind) for kind in kinds]
            if not (page_key := next((key for key in keys if key in self._page_at), None)):
                break
            pages.append(self._page_at[page_key])
            pages_prefilled &= page_key.only_prefilled
            if not self.states:
                resumed, only_prefilled = len(pages), pages_prefilled
            elif found := [(key, queue[key]) for key in keys for queue in self._marked.values() if key in queue]:
                key, state = found[0]
                resumed, only_prefilled = len(pages), pages_prefilled and key.only_prefilled
        return Match(pages[:resumed], state, only_prefilled, len(pages) * PAGE)

    # ---- Pages

    def spare_pages(self, match: Match | None = None) -> int:
        """How many can be taken, once those of `match` are held."""
        return self.pages.free + len(self._idle) - sum(page in self._idle for page in (match.pages if match else ()))

    def take_page(self) -> int:
        if not self.pages.free:
            self._forget_page(next(iter(self._idle)))
        return self.pages.take()

    def hold_page(self, page: int) -> int:
        self._idle.pop(page, None)
        return self.pages.hold(page)

    def release_pages(self, pages: list[int]) -> None:
        """The last ones go first, as they are no use without the others."""
        for page in reversed(pages):
            self.pages.drop(page)
            if page in self._key_of and self.pages.holders(page) == 1:
                self._idle[page] = None

    def keep_page(self, key: Key, page: int) -> None:
        """It replaces an older copy, so that a sequence's pages age together."""
        if key in self._page_at:
            self._forget_page(self._page_at[key])
        self._page_at[key], self._key_of[page] = self.pages.hold(page), key

    def _forget_page(self, page: int) -> None:
        del self._page_at[self._key_of.pop(page)]
        self._idle.pop(page, None)
        self.pages.drop(page)

    # ---- States

    def take_state(self) -> int | None:
        assert self.states
        while not self.states.free and self._forget_oldest_state():
            pass
        return self.states.take() if self.states.free else None

    def keep_state(self, mark: Mark, key: Key, slot: int, most: int) -> None:
        """With `most` states in all."""
        assert self.states
        self.states.hold(slot)
        self.forget_state(mark, key)
        self._marked[mark][key] = slot
        if sum(map(len, self._marked.values())) > most:
            self._forget_oldest_state()

    def forget_state(self, mark: Mark, key: Key) -> None:
        if self.states and key in self._marked[mark]:
            self.states.drop(self._marked[mark].pop(key))

    def refresh_states(self, sequence: Sequence) -> None:
        """For one that resumes: the landmark that it starts from, and the waypoints on its way there."""
        waypoints = range(WAYPOINT_SPACING, sequence.read + 1, WAYPOINT_SPACING)[-WAYPOINTS:]
        for mark, lengths in ((Mark.WAYPOINT, waypoints), (Mark.LANDMARK, [sequence.read])):
            for key in (Key(sequence.digest(length), kind) for length in lengths for kind in (False, True)):
                if key in self._marked[mark]:
                    self._marked[mark].move_to_end(key)

    def _forget_oldest_state(self) -> bool:
        waypoints, landmarks = self._marked[Mark.WAYPOINT], self._marked[Mark.LANDMARK]
        mark = Mark.LANDMARK if landmarks and len(waypoints) <= WAYPOINTS else Mark.WAYPOINT
        if not self._marked[mark]:
            return False
        self.forget_state(mark, next(iter(self._marked[mark])))
        return True
