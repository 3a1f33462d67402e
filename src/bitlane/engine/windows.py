"""The pages of layers with a sliding window. They are a second pool, of which a sequence holds only what it can see.

A sequence's table for them is as long as its other one, but the entries before its reach mean nothing.
"""

from collections.abc import Container
from collections.abc import Sequence as Items

from bitlane.engine.cached_pages import CachedPages, Key
from bitlane.engine.sequence import Sequence
from bitlane.ops.batch import PAGE
from bitlane.tensor import ceil_div


class Windows:
    def __init__(self, count: int, reach: int) -> None:
        """A token sees into `reach` pages before its own."""
        self.pages, self.reach = CachedPages(count), reach

    def first_in_reach(self, position: int) -> int:
        return max(0, position // PAGE - self.reach)

    def has_room(self, sequence: Sequence, matched: Items[Key], resumed: int, others: int) -> bool:
        """For one that would start at `resumed` from those pages, with a page to spare for each of the others."""
        more = min(ceil_div(sequence.length - resumed, PAGE), self.reach + 1 - len(matched))
        return more + others <= self.pages.spare(self.pages.page_at[key] for key in matched)

    def start(self, sequence: Sequence, matched: Items[Key]) -> None:
        held = [self.pages.hold(self.pages.page_at[key]) for key in matched]
        sequence.window_pages = [0] * self.first_in_reach(sequence.read) + held

    def most_rows(self, sequence: Sequence, others: int) -> int:
        """Of a prompt, in one step. Rather than drive the others out, it goes a page at a time."""
        return max(PAGE, (len(sequence.window_pages) + self.pages.spare() - others) * PAGE - sequence.read)

    def slide(self, sequence: Sequence, before: int, favoured: Container[int]) -> None:
        """Lets go of what it could see at `before`, and can no longer. Later prompts may well need the `favoured`."""
        for index in range(self.first_in_reach(before), self.first_in_reach(sequence.read)):
            self.pages.release(sequence.window_pages[index], favoured=index in favoured)

    def release(self, sequence: Sequence) -> None:
        for page in reversed(sequence.window_pages[self.first_in_reach(sequence.read) :]):
            self.pages.release(page, favoured=True)
        sequence.window_pages = []
