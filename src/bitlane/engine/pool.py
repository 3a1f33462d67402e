"""Numbered pieces of memory that several holders may share: the pages of a cache, or the slots for states."""


class Pool:
    """What was freed last is taken first, so that one user touches no more memory than they need."""

    def __init__(self, numbers: range) -> None:
        self._holders: dict[int, int] = {}
        self._free = list(reversed(numbers))

    @property
    def free(self) -> int:
        return len(self._free)

    def holders(self, number: int) -> int:
        return self._holders.get(number, 0)

    def take(self) -> int:
        self._holders[number := self._free.pop()] = 1
        return number

    def hold(self, number: int) -> int:
        self._holders[number] += 1
        return number

    def drop(self, number: int) -> None:
        self._holders[number] -= 1
        if not self._holders[number]:
            del self._holders[number]
            self._free.append(number)
