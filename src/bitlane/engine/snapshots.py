"""Copies of a recurrent state, which cannot be rolled back as a cache can."""

from collections.abc import Mapping

from bitlane.backends import Device
from bitlane.tensor import Buffer, Role

SPACING = 512  # the most tokens that an edit re-reads, within the last SPAN
SPAN = 4096
SNAPSHOTS = SPAN // SPACING + 4  # the rest stay near the end, which is what chat templates rewrite


class Snapshots:
    """Each is the state after the first `position` tokens of the one sequence that the model holds."""

    def __init__(self, states: Mapping[Device, Buffer]) -> None:
        self._states = states
        self._stores = {device: device.allocate(SNAPSHOTS * s.nbytes, Role.STATE) for device, s in states.items()}
        self._slots: dict[int, int] = {}  # by position
        for device, store in self._stores.items():  # take the pages now, so that memory does not grow with the text
            device.clear(store.address, store.nbytes)

    @property
    def latest(self) -> int:
        return max(self._slots, default=0)

    def take(self, position: int) -> None:
        if position in self._slots:
            return
        if len(self._slots) == SNAPSHOTS:
            del self._slots[self._least_useful(position)]
        slot = min(set(range(SNAPSHOTS)).difference(self._slots.values()))
        for device, state in self._states.items():
            device.duplicate(self._stores[device].address + slot * state.nbytes, state.address, state.nbytes)
        self._slots[position] = slot

    def forget_after(self, position: int) -> None:
        self._slots = {taken: slot for taken, slot in self._slots.items() if taken <= position}

    def restore_latest(self) -> int:
        """Returns its position. With none, the state is the fresh one."""
        slot = self._slots.get(self.latest)
        for device, state in self._states.items():
            if slot is None:
                device.clear(state.address, state.nbytes)
            else:
                device.duplicate(state.address, self._stores[device].address + slot * state.nbytes, state.nbytes)
        return self.latest

    def _least_useful(self, end: int) -> int:
        """The oldest whose loss leaves no wide gap, or else the one whose gap is least for its age."""
        positions = [0, *sorted(self._slots), end]
        gaps = {positions[i]: positions[i + 1] - positions[i - 1] for i in range(1, len(positions) - 1)}
        spare = [position for position, gap in gaps.items() if gap <= SPACING]
        distant = [position for position in gaps if end - position > SPAN]
        return spare[0] if spare else min(distant or gaps, key=lambda position: gaps[position] / (end - position))
