"""Pages and recurrent states that later prompts may start from, under the digest of all the tokens up to their end."""

from collections import OrderedDict
from collections.abc import Container
from enum import Enum, auto
from typing import NamedTuple

from bitlane.engine.cached_pages import CachedPages, Key
from bitlane.engine.pool import Pool
from bitlane.engine.sequence import Sequence
from bitlane.engine.windows import Windows
from bitlane.ops.batch import FRESH, PAGE

WAYPOINT_SPACING, WAYPOINT_REACH = 512, 4096  # an edit within the reach reads at most the spacing again
WAYPOINTS = WAYPOINT_REACH // WAYPOINT_SPACING + 1


class Mark(Enum):
    """Why a state is kept. Each kind has its own queue, so that neither can drive the other out."""

    WAYPOINT = auto()  # at even distances
    LANDMARK = auto()  # where prompts part: near the end of a prompt or a reply, and where one left another


class Match(NamedTuple):
    pages: list[int]  # to start from
    window_keys: list[Key]  # of the windowed layers' pages that are then in reach
    state: int  # the one after them
    only_prefilled: bool
    shared: int  # tokens that an earlier sequence had too, with or without a state


class PrefixCache:
    """It holds what it lists, and gives up the least recently used when the pools run out."""

    def __init__(self, pages: CachedPages, windows: Windows | None, states: Pool | None) -> None:
        self.pages, self.windows, self.states = pages, windows, states
        self._marked: dict[Mark, OrderedDict[Key, int]] = {mark: OrderedDict() for mark in Mark}

    def match(self, sequence: Sequence) -> Match:
        """The longest prefix that has its pages, those of its window, and its state.

        The last token of the prefill is always read, for its logits.
        """
        kinds = (True,) if sequence.repeatable else (True, False)
        choices: list[list[Key]] = []  # for each page
        found: list[Key] = []
        for length in range(PAGE, sequence.prefill_length * sequence.resumes, PAGE):
            choices.append([Key(sequence.digest(length), kind) for kind in kinds])
            if not (key := _first(choices[-1], self.pages.page_at)):
                break
            found.append(key)
        for count in range(len(found), 0, -1):
            window_keys = self._window_keys(choices, count)
            states = [
                (key, queue[key]) for key in choices[count - 1] for queue in self._marked.values() if key in queue
            ]
            if window_keys is not None and (states or not self.states):
                state_key, state = states[0] if states else (found[0], FRESH)
                only_prefilled = all(key.only_prefilled for key in (*found[:count], *window_keys, state_key))
                pages = [self.pages.page_at[key] for key in found[:count]]
                return Match(pages, window_keys, state, only_prefilled, len(found) * PAGE)
        return Match([], [], FRESH, True, len(found) * PAGE)

    def _window_keys(self, choices: list[list[Key]], count: int) -> list[Key] | None:
        """For a start after `count` pages, if all are there."""
        if not self.windows:
            return []
        keys = []
        for index in range(self.windows.first_in_reach(count * PAGE), count):
            if not (key := _first(choices[index], self.windows.pages.page_at)):
                return None
            keys.append(key)
        return keys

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


def _first(keys: list[Key], present: Container[Key]) -> Key | None:
    return next((key for key in keys if key in present), None)
