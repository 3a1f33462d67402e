"""The scheduler against a pretend device, whose pages and states hold the tokens that they were made from."""

import math
import random
from collections import Counter

import pytest

from bitlane.engine import sizes
from bitlane.engine.scheduler import Limits, Scheduler
from bitlane.engine.sequence import LONGEST_LEAD, Sequence
from bitlane.ops import Family
from bitlane.ops.batch import FRESH, PAGE


class Pretence:
    """Runs steps as the engine does, and fails at any read of the wrong past, or any write to what is shared."""

    def __init__(self, limits):
        self.scheduler, self.limits = Scheduler(limits), limits
        # Each holds a hash of the tokens so far, and whether prefill read them all.
        self.cells, self.window_cells, self.states = {}, {}, {FRESH: (0, True)}
        self.live, self.choosing, self.rows_read = [], [], 0

    def add(self, tokens, more, **options):
        self.scheduler.add(sequence := Sequence(tokens=tokens, limit=len(tokens) + more, **options))
        self.live.append(sequence)
        sequence.hashes = [0]
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)

    def step(self, meanwhile=lambda: None):
        step = self.scheduler.plan()
        if step:
            self.check_sharing(step)
        for sequence in self.choosing:  # as on a GPU, the tokens come after the next step is planned
            sequence.awaits_token = False
            sequence.tokens.append(len(sequence.tokens) % 3)
            if sequence in self.live and len(sequence.tokens) == sequence.limit:
                self.remove(sequence)
        was_busy, self.choosing = bool(self.choosing), []
        if not step:
            return was_busy
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            self.read(step.family, sequence, span)
        meanwhile()
        self.scheduler.advance(step)
        self.choosing = [s for s in step.sequences if s in self.live and s.read == len(s.tokens)]
        for sequence in self.choosing:
            sequence.awaits_token = True
        return True

    def check_sharing(self, step):
        limits, cache, rows = self.limits, self.scheduler.cache, sum(span.length for span in step.spans)
        assert rows <= (limits.prefill_rows if step.family is Family.PREFILL else limits.parallel)
        assert len(step.spans) <= (sizes.prompts_in(limits.prefill_rows) if step.family is Family.PREFILL else rows)
        written = [slot for span in step.spans for _, slot in (*span.checkpoints, (0, span.target))]
        for span in step.spans:
            last = (span.position + span.length - 1) // PAGE
            own = slice(span.position // PAGE, last + 1)
            assert all(cache.pages.pool.holders(page) == 1 for page in span.pages[own])
            assert all(cache.windows.pages.pool.holders(page) == 1 for page in span.window_pages[own])
            if step.family is Family.PREFILL and span.position % PAGE:
                assert span.position // PAGE == last and not span.checkpoints
            assert not limits.slots or span.source == span.target or span.source not in written
        if limits.slots:
            assert len(set(written)) == len(written) and all(cache.states.holders(slot) == 1 for slot in written)

    def read(self, family, sequence, span):
        hashes, is_prefill = sequence.hashes, family is Family.PREFILL
        for token in sequence.tokens[len(hashes) - 1 :]:
            hashes.append(hash((hashes[-1], token)))
        cell = lambda position: (span.pages[position // PAGE], position % PAGE)  # noqa: E731
        seen = [*range(0, span.position, 29), *range(span.position)[-1:]]
        past = [(self.cells[cell(position)], position + 1) for position in seen]
        window_cell = lambda position: (span.window_pages[position // PAGE], position % PAGE)  # noqa: E731
        if self.limits.window_pages:
            in_reach = [position for position in seen if position // PAGE >= span.position // PAGE - self.limits.reach]
            past += [(self.window_cells[window_cell(position)], position + 1) for position in in_reach]
        past += [(self.states[span.source], span.position)] if self.limits.slots else []
        assert all(held == hashes[length] for (held, _), length in past)
        if sequence.repeatable:
            assert is_prefill == (span.position < sequence.prompt_length)
            assert all(prefilled for (_, prefilled), length in past if length <= sequence.prompt_length)
        prefilled = is_prefill and all(prefilled for (_, prefilled), _ in past)
        for position in range(span.position, span.position + span.length):
            self.cells[cell(position)] = hashes[position + 1], prefilled
            if self.limits.window_pages:
                self.window_cells[window_cell(position)] = hashes[position + 1], prefilled
        for rows, slot in (*span.checkpoints, (span.length, span.target)) if self.limits.slots else ():
            self.states[slot] = hashes[span.position + rows], prefilled
        self.rows_read += span.length

    def check_holders(self):
        """Each page and slot has exactly the holders that it counts."""
        cache, running = self.scheduler.cache, self.scheduler.running
        pools = [(cache.pages, self.limits.pages, [page for sequence in running for page in sequence.pages])]
        if cache.windows:
            held = [page for s in running for page in s.window_pages[max(0, s.read // PAGE - self.limits.reach) :]]
            pools.append((cache.windows.pages, self.limits.window_pages, held))
        for cached, count, held in pools:
            pages = Counter([*cached.page_at.values(), *held])
            assert pages == cached.pool._holders and len(pages) + cached.pool.free == count
            assert cached.spare() == count - len(set(held))
        if cache.states:
            kept = [slot for queue in cache._marked.values() for slot in queue.values()]
            slots = Counter([*kept, *(sequence.state for sequence in running if sequence.state != FRESH)])
            assert slots == cache.states._holders and len(slots) + cache.states.free == self.limits.slots - 1

    def drain(self, most=20_000):
        assert not all(self.step() for _ in range(most))


@pytest.mark.parametrize("seed", range(150))
def test_every_request_ends_and_nothing_leaks_or_is_written_while_shared(seed):
    rng, context = random.Random(seed), 6 * PAGE
    rows = rng.choice([5, 37, 64, 200, 512])
    pools = context // PAGE + rng.choice([0, 1, 4, 30]), rng.choice([0, 2, 3, 6, 30])
    reach = seed // 3 % 3
    windows = (reach + rng.choice([2, 3, 8, 30]), reach) if seed % 3 == 0 else ()
    device = Pretence(Limits(rng.choice([1, 2, 5, 20]), rows, min(rows, rng.choice([64, 512])), *pools, *windows))
    pasts, finishing = [[rng.randrange(3) for _ in range(context)]], []

    def meddle():
        if rng.random() < 0.15:
            tokens = rng.choice(pasts)[: rng.randrange(context - 30)] + [
                rng.randrange(3) for _ in range(rng.randint(1, 20))
            ]
            more = min(rng.choice([1, 5, 70, 300]), context + 1 - len(tokens))
            options = {"repeatable": rng.random() < 0.4, "resumes": rng.random() < 0.9}
            finishing.append(device.add(tokens, more, taken=rng.choice([math.inf, len(tokens) - 20]), **options))
            pasts.append(tokens)  # which grows with the reply
        if device.live and rng.random() < 0.03:
            finishing.remove(victim := rng.choice(device.live))
            device.remove(victim)
        if device.live and rng.random() < 0.2:
            reader = rng.choice(device.live)
            reader.taken = len(reader.tokens) - rng.choice([0, 0, LONGEST_LEAD])

    for _ in range(120):
        meddle()
        device.step(meddle)
        device.check_holders()
    while device.live:  # a reader never waits for those who have stopped reading
        (sequence := rng.choice(device.live)).taken = math.inf
        device.drain()
        assert sequence not in device.live
    device.check_holders()
    assert all(len(sequence.tokens) == sequence.limit for sequence in finishing)
    assert not (device.live or device.scheduler.running or device.scheduler.waiting)
    assert device.scheduler.cache.pages.spare() == device.limits.pages


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_window_resumes_at_the_end_of_a_prompt_after_a_long_reply(repeatable):
    device, prompt = Pretence(Limits(1, 512, 512, 100, 0, window_pages=12, reach=4)), [1, 2, 0] * 700
    device.add(list(prompt), 1500, repeatable=repeatable)
    device.drain()
    turn = device.add([*prompt[:-5], *[2] * 40], 1, repeatable=repeatable)
    device.drain()
    assert turn.resumed == 2048


def test_a_window_resumes_where_prompts_have_parted_before():
    device, system = Pretence(Limits(1, 512, 512, 200, 0, window_pages=24, reach=4)), [1] * 700
    turns = [device.add([*system, *[token] * 3000], 1) for token in (2, 3, 4)]
    device.drain()
    assert [turn.resumed for turn in turns] == [0, 0, 640]


def test_a_long_prompt_takes_turns_with_replies():
    device = Pretence(Limits(4, 512, 128, 100, 30))
    reply = device.add([1], 100)
    device.step(), device.step()
    assert len(reply.tokens) == 1 + 1  # its next is being chosen
    long = device.add([2] * 2000, 1)
    for _ in range(20):
        device.step()
    assert (len(reply.tokens), long.read) == (1 + 1 + 10, 10 * 128)


@pytest.mark.parametrize("slots", [0, 2])
def test_a_paused_reply_gives_up_its_memory(slots):
    device = Pretence(Limits(1, 512, 512, 8, slots))
    paused = device.add([1], 500, taken=1)
    device.drain()
    assert len(paused.tokens) <= 2 + LONGEST_LEAD
    other = device.add([2] * 400, 100)
    device.drain()
    assert len(other.tokens) == 500 and device.live == [paused]
    paused.taken = math.inf
    device.drain()
    assert len(paused.tokens) == 501


def test_a_reader_does_not_wait_for_a_prefix_that_another_has_no_room_to_read():
    device = Pretence(Limits(4, 128, 128, 100, 0, window_pages=7, reach=4))
    device.add([1] * 182, 500, taken=182 - LONGEST_LEAD)  # it pauses with three pages of the window's seven
    held_up = device.add([1] * 2000, 1, taken=0)
    device.drain()
    assert 0 < held_up.read < 2000
    read = device.add([1] * 2000, 9)
    device.drain()
    assert len(read.tokens) == 2009


@pytest.mark.parametrize("window_pages", [0, 8])
def test_short_requests_fill_a_pool_that_just_holds_them(window_pages):
    device = Pretence(Limits(8, 128, 128, 8, 0, window_pages=window_pages, reach=window_pages // 2))
    paused = [device.add([n], 16, taken=1 - LONGEST_LEAD) for n in range(8)]
    device.drain()
    assert [len(sequence.tokens) for sequence in paused] == [2] * 8


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("most", [1, 37, 512, 2048])
def test_a_prompt_is_padded_by_little(most, gpu):
    listed = sizes.prefill_sizes(most, gpu=gpu)
    assert listed[-1] == most and len(listed) < 45
    for rows in range(1, most + 1):
        assert (
            rows <= sizes.padded(rows, listed) <= (max(rows + 63, rows * 1.25) if gpu else max(rows + 15, rows * 1.125))
        )
