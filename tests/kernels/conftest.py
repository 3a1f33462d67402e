import numpy as np
import pytest

from bitlane import ops
from bitlane.backends import open_device
from bitlane.harness.case import Inputs
from bitlane.harness.check import link
from bitlane.tensor import F16


@pytest.fixture
def attention_at_depth():
    """Links attention once on a device and once on `reference`. Returns, for each, a function from depth to result."""

    def program_on(device, drawn, tokens, heads, size, capacity):
        on = Inputs(device, drawn)
        position = on.array(np.zeros(1, np.int32))
        keys, values = (on.normal(1, capacity, size, dtype=F16) for _ in range(2))
        out, q = (on.normal(tokens, heads, size) for _ in range(2))
        program = link([ops.Attention(out, q, keys, values, position, None)], device)

        def run(depth):
            device.write(position.buffer.address, np.array([depth], np.int32))
            program.run()
            return device.download(out)

        return run

    def both(device, **sizes):
        drawn = []
        return program_on(device, drawn, **sizes), program_on(open_device("reference"), drawn, **sizes)

    return both
