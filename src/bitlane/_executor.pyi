from collections.abc import Sequence

SCRATCH_BYTES: int

class Executable:
    def __init__(
        self,
        steps: Sequence[tuple[int, int, int]],
        words: Sequence[int],
        relocations: Sequence[tuple[int, int]],
        threads: int,
        /,
    ) -> None: ...
    def run(self, addresses: Sequence[int], stream: int | None) -> None: ...

def instruction_sets() -> list[str]: ...
def address_of(array: object, /) -> int: ...
