"""Which rows of which sequences each step reads, and which pages and states they get. It touches no device.

Call `plan`, start the step, and then call `advance`. A sequence may be added or removed at any point.
"""

from bisect import insort
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, count, islice
from operator import attrgetter
from typing import Any

from bitlane.engine.cached_pages import CachedPages, Key
from bitlane.engine.pool import Pool
from bitlane.engine.prefix_cache import WAYPOINT_REACH, WAYPOINT_SPACING, WAYPOINTS, Mark, Match, PrefixCache
from bitlane.engine.sequence import LONGEST_LEAD, Sequence
from bitlane.engine.sizes import prompts_in
from bitlane.engine.windows import Windows
from bitlane.ops import Family
from bitlane.ops.batch import FRESH, PAGE, Span
from bitlane.tensor import ceil_div

LONGEST_DECODE_SPAN = 17
# A template may spell the end of a prompt otherwise in the next turn, so its landmark keeps this far from there.
REWRITTEN_TOKENS = 32

by_age = attrgetter("age")


def checkpoints_for(sequences: int) -> int:
    """The states worth keeping: one chat's waypoints, and the landmarks of so many, or of eight that take turns."""
    return WAYPOINTS + 3 + 4 * max(8, sequences)


@dataclass(frozen=True)
class Limits:
    parallel: int  # sequences in a step, and rows in a decode step without drafts
    prefill_rows: int
    prefill_rows_beside_replies: int  # so that a long prompt does not freeze them
    pages: int
    slots: int  # with FRESH; none for a model with no recurrent state
    window_pages: int = 0  # for the layers with a sliding window, if any
    reach: int = 0  # how many of those a token sees before its own
    waypoints: bool = True  # there are slots for the states at those


@dataclass
class Step:
    family: Family
    sequences: list[Sequence] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)  # one for each


class Scheduler:
    """Sequences whose readers keep up come first, and then the older ones. The first never waits for memory."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.windows = Windows(limits.window_pages, limits.reach) if limits.window_pages else None
        states = Pool(range(FRESH + 1, limits.slots)) if limits.slots else None
        self.cache = PrefixCache(CachedPages(limits.pages), self.windows, states)
        self.waiting: list[Sequence] = []  # by age
        self.running: list[Sequence] = []  # by age; these hold memory
        self._ages, self._most_running, self._prefilled_last = count(), 0, False

    def add(self, sequence: Sequence) -> None:
        sequence.age = next(self._ages)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self._release(sequence)

    def plan(self) -> Step | None:
        """Prompts and replies take turns."""
        step = (self._decode() or self._prefill()) if self._prefilled_last else (self._prefill() or self._decode())
        self._prefilled_last = step is not None and step.family is Family.PREFILL
        return step

    def lengthen(self, step: Step, drafts: Mapping[Any, int], reach: int) -> int:
        """Adds rows for drafts to spans of one row, where there is memory to spare for them and for `reach` rows.

        Those spans move to the front, and leave the state before them as it is. Returns their count.
        """
        pairs = []
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            rows = 1 + drafts.get(sequence, 0)
            if rows > 1 and self._claim(sequence, sequence.read + max(rows, reach)) and self._branch(sequence):
                span = self._span_of(sequence, rows)
            pairs.append((sequence, span))
        pairs.sort(key=lambda pair: pair[1].length == 1)
        step.sequences, step.spans = [sequence for sequence, _ in pairs], [span for _, span in pairs]
        return sum(span.length > 1 for span in step.spans)

    def advance(self, step: Step) -> None:
        """The step's tokens must be known by now."""
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            if not sequence.pages:  # it was removed
                continue
            sequence.read += span.length
            sequence.only_prefilled &= step.family is Family.PREFILL
            is_reusable = sequence.is_followed and (sequence.only_prefilled or not sequence.repeatable)
            if sequence.read % PAGE < span.length and is_reusable:
                self._keep(sequence, span)
            if self.windows and sequence.read % PAGE < span.length:
                self.windows.slide(sequence, span.position, self._at_landmarks(sequence))
            self._return_borrowed(sequence)

    # ---- Replies

    def _decode(self) -> Step | None:
        ranked = self._ranked()
        ready = [s for s in ranked if self._can_decode(s)][: self.limits.parallel]
        step, spare_rows = Step(Family.DECODE), self.limits.parallel - len(ready)
        for sequence in ready:
            # It has more than one token to read only if it was set aside.
            rows = min(sequence.length - sequence.read, 1 + spare_rows, LONGEST_DECODE_SPAN)
            if sequence.pages and (span := self._span(sequence, rows, ranked)):
                step.sequences.append(sequence)
                step.spans.append(span)
                spare_rows -= rows - 1
        return step if step.spans else None

    @staticmethod
    def _can_decode(sequence: Sequence) -> bool:
        is_paused = len(sequence.tokens) - sequence.taken >= LONGEST_LEAD
        return sequence.prefill_length <= sequence.read < sequence.to_read and not is_paused

    def _ranked(self) -> list[Sequence]:
        return sorted(self.running, key=lambda sequence: not sequence.is_attended)

    # ---- Prompts

    def _prefill(self) -> Step | None:
        reading = [s for s in self.running if s.read < s.prefill_length]
        if not reading and not self.waiting:
            return None
        limits, step = self.limits, Step(Family.PREFILL)
        room = limits.prefill_rows_beside_replies if any(map(self._can_decode, self.running)) else limits.prefill_rows
        most_spans = min(limits.parallel, prompts_in(room))
        while room and len(step.spans) < most_spans:
            if not (sequence := reading.pop(0) if reading else self._admit(step)):
                break
            if not (rows := self._rows_of_prompt(sequence, room, is_first=not step.spans)):
                break
            if self.windows:
                rows = min(rows, self.windows.most_rows(sequence, others=len(self.running) - 1))
            others = [s for s in self._ranked() if s not in step.sequences]
            if sequence.pages and (span := self._span(sequence, rows, others)):
                step.sequences.append(sequence)
                step.spans.append(span._replace(checkpoints=self._checkpoints(sequence, rows)))
                room -= rows
        return step if step.spans else None

    @staticmethod
    def _rows_of_prompt(sequence: Sequence, room: int, *, is_first: bool) -> int:
        """A prompt is cut at the ends of pages, unless a whole step is shorter than one."""
        start, end = sequence.read, sequence.prefill_length
        if start % PAGE:
            end = min(end, start + -start % PAGE)
        if end - start <= room:
            return end - start
        return room // PAGE * PAGE or room * is_first

    def _admit(self, step: Step) -> Sequence | None:
        """The first in rank that may start. Only an attended one may push others out, and only unattended ones."""
        parallel = self.limits.parallel
        if sum(sequence.is_attended for sequence in self.running) >= parallel:
            return None
        is_crowded = len(self.running) >= parallel
        attended = (s for s in self.waiting if s.is_attended)
        others = () if is_crowded else (s for s in self.waiting if not (s.is_attended or s.was_set_aside))
        for sequence in islice(chain(attended, others), parallel):
            match = self.cache.match(sequence)
            if step.spans and self._would_repeat_work(sequence, match):  # with no spans, that other is held up
                continue
            while not self._has_room(sequence, match):
                idle = [s for s in self.running if not s.is_attended and s not in step.sequences]
                if not (idle and sequence.is_attended):
                    return None
                self._set_aside(idle[-1])
            self._start(sequence, match)
            return sequence
        return None

    def _would_repeat_work(self, sequence: Sequence, match: Match) -> bool:
        """Whether another is about to read a page that this one could then resume after."""
        ends = [
            end for end in (len(match.pages) * PAGE + PAGE, match.shared + PAGE) if end <= self._last_landmark(sequence)
        ]
        return sequence.resumes and any(
            other.read < end <= other.prefill_length and other.digest(end) == sequence.digest(end)
            for other in self.running
            for end in ends
        )

    def _has_room(self, sequence: Sequence, match: Match) -> bool:
        """With a page to spare for each other that may grow, or the newcomer would soon be set aside."""
        growing = sum(len(s.pages) * PAGE < s.to_read for s in self.running)
        pages = ceil_div(sequence.length, PAGE) - len(match.pages) + growing
        has_slot = not self.limits.slots or len(self.running) + 1 < self.limits.slots
        resumed, others = len(match.pages) * PAGE, sum(len(s.window_pages) * PAGE < s.to_read for s in self.running)
        has_window = not self.windows or self.windows.has_room(sequence, match.window_keys, resumed, others)
        return has_slot and has_window and pages <= self.cache.pages.spare(match.pages)

    def _start(self, sequence: Sequence, match: Match) -> None:
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=by_age)
        self._most_running = max(self._most_running, len(self.running))
        sequence.pages = [self.cache.pages.hold(page) for page in match.pages]
        sequence.read, sequence.only_prefilled, sequence.fork = (
            len(match.pages) * PAGE,
            match.only_prefilled,
            match.shared,
        )
        self.cache.pages.extend(sequence.pages, ceil_div(sequence.length, PAGE))
        if self.windows:
            self.windows.start(sequence, match.window_keys)
        if not sequence.was_set_aside:
            sequence.resumed = sequence.read
        if self.cache.states and match.state != FRESH:
            sequence.state = self.cache.states.hold(match.state)
            self.cache.refresh_states(sequence)

    # ---- Memory

    def _span(self, sequence: Sequence, rows: int, ranked: list[Sequence]) -> Span | None:
        """Gets the memory for its next rows, if need be from those that rank below it."""
        while not self._claim(sequence, sequence.read + rows):
            if not (below := [s for s in ranked[ranked.index(sequence) + 1 :] if s.pages]):
                return None
            self._set_aside(below[-1])
        return self._span_of(sequence, rows)

    @staticmethod
    def _span_of(sequence: Sequence, rows: int) -> Span:
        source = sequence.borrowed[0] if sequence.borrowed else sequence.state
        return Span(sequence.read, rows, sequence.pages, source, sequence.state, (), sequence.window_pages)

    def _claim(self, sequence: Sequence, length: int) -> bool:
        count = ceil_div(length, PAGE)
        if len(sequence.pages) < count and not self.cache.pages.extend(sequence.pages, count):
            return False
        if self.windows and not self.windows.pages.extend(sequence.window_pages, count):
            return False
        states = self.cache.states
        if not states or states.holders(sequence.state) == 1:
            return True
        return self._branch(sequence) or states.holders(sequence.state) == 1  # the cache may have let go of it

    def _branch(self, sequence: Sequence) -> bool:
        """Has its next state written to another slot than the present one."""
        if self.cache.states and not sequence.borrowed:
            if (slot := self.cache.take_state()) is None:
                return False
            sequence.borrowed, sequence.state = [sequence.state], slot
        return True

    def _set_aside(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.was_set_aside = True
        if not sequence.repeatable:
            sequence.prefill_length = len(sequence.tokens)
        insort(self.waiting, sequence, key=by_age)

    def _release(self, sequence: Sequence) -> None:
        for page in reversed(sequence.pages):  # the last go first, as they are no use without the others
            self.cache.pages.release(page)
        if self.windows:
            self.windows.release(sequence)
        sequence.borrowed.append(sequence.state)
        self._return_borrowed(sequence)
        sequence.pages, sequence.state, sequence.read = [], FRESH, 0

    def _return_borrowed(self, sequence: Sequence) -> None:
        while sequence.borrowed:
            if (slot := sequence.borrowed.pop()) != FRESH and self.cache.states:
                self.cache.states.drop(slot)

    # ---- What later prompts may start from

    def _last_landmark(self, sequence: Sequence) -> int:
        rewritten = REWRITTEN_TOKENS if self.limits.slots or self.windows else 0
        return (sequence.prefill_length - 1 - rewritten) // PAGE * PAGE

    def _at_landmarks(self, sequence: Sequence) -> set[int]:
        """The pages that a window needs to start where this prompt left another, or near its end."""
        reach, fork, last = self.limits.reach, sequence.fork // PAGE, self._last_landmark(sequence) // PAGE
        return {*range(fork - reach, fork), *range(last - reach, sequence.prefill_length // PAGE)}

    def _marks(self, sequence: Sequence, length: int) -> list[Mark]:
        """Why the state after `length` tokens, which are whole pages, is worth keeping."""
        is_near = self.limits.waypoints and sequence.prefill_length - length < WAYPOINT_REACH + WAYPOINT_SPACING
        is_landmark = length in (sequence.fork, self._last_landmark(sequence)) or length > sequence.prefill_length
        marks = [Mark.WAYPOINT] * (is_near and length % WAYPOINT_SPACING == 0) + [Mark.LANDMARK] * is_landmark
        return marks if self.limits.slots and sequence.resumes else []

    def _checkpoints(self, sequence: Sequence, rows: int) -> list[tuple[int, int]]:
        """Slots for the states within a span. The one at its end needs none, as the next step can write elsewhere."""
        checkpoints = []
        for done in range(PAGE, rows, PAGE):
            if self._marks(sequence, sequence.read + done) and (slot := self.cache.take_state()) is not None:
                checkpoints.append((done, slot))
                sequence.borrowed.append(slot)
        return checkpoints

    def _keep(self, sequence: Sequence, span: Span) -> None:
        """The pages that a span has filled, and its marked states. Of a reply's landmarks only the latest stays."""
        slots, most = dict([*span.checkpoints, (span.length, span.target)]), checkpoints_for(self._most_running)
        for length in range(span.position // PAGE * PAGE + PAGE, sequence.read + 1, PAGE):
            key = Key(sequence.digest(length), sequence.only_prefilled)
            self.cache.pages.keep(key, sequence.pages[length // PAGE - 1])
            if self.windows:
                self.windows.pages.keep(key, sequence.window_pages[length // PAGE - 1])
            if slot := slots.get(length - span.position):
                if length - PAGE > sequence.prefill_length:
                    self.cache.forget_state(Mark.LANDMARK, Key(sequence.digest(length - PAGE), False))
                for mark in self._marks(sequence, length):
                    self.cache.keep_state(mark, key, slot, most)
