import numpy as np
import pytest

from bitlane import ops
from bitlane.backends import open_device
from bitlane.harness.case import Inputs
from bitlane.harness.check import link
from bitlane.ops.batch import PAGE, Span
from bitlane.tensor import F16


@pytest.fixture
def attention_at_depth():
    """Links attention once on a device and once on `reference`. Returns, for each, a function from depth to result."""

    def program_on(device, drawn, tokens, heads, size, capacity):
        on, pages = Inputs(device, drawn), range(capacity // PAGE)
        words = on.array(np.zeros(ops.Batch.size(tokens, 1, len(pages)), np.int32))
        batch = ops.Batch(words, tokens, 1, ops.Family.DECODE if tokens == 1 else ops.Family.PREFILL)
        keys, values = (on.normal(len(pages), 1, PAGE, size, dtype=F16) for _ in range(2))
        with ops.trace() as nodes:
            out = ops.attention(on.normal(tokens, heads, size), keys, values, batch)
        out.buffer.back_with(on.normal(*out.shape).buffer)
        program = link(nodes, device)

        def run(depth):
            encoded = batch.encode([0] * tokens, [Span(depth, tokens, pages[::-1])])
            device.write(words.buffer.address, np.array(encoded, np.int32))
            program.run()
            return device.download(out)

        return run

    def both(device, **sizes):
        drawn = []
        return program_on(device, drawn, **sizes), program_on(open_device("reference"), drawn, **sizes)

    return both
