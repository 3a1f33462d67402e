"""Running one op on the caller's arrays. All that does not depend on their addresses is worked out once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from bitlane import ops
from bitlane.backends import Device, open_device
from bitlane.backends.steps import Executable
from bitlane.eager.libraries import ADDRESS_CLASSES, HOST, LIBRARIES, Library, Signature
from bitlane.errors import BitlaneError
from bitlane.graph import Placer, Plan
from bitlane.quants import BlockFormat, Packed
from bitlane.tensor import ALIGNMENT, Buffer, DType, Role, Shape, Tensor, ceil_div
from bitlane.tensor.layout import byte_span

CACHED_PROGRAMS = 1024

# Called as op(constant, out, *operands) under a trace. `out` is None where the op is to make its own.
Op = Callable[..., Tensor]
# Tried instead of a plan when a layout is first seen, as unplanned(constant, all the arrays, out, their signatures).
# It returns the result, or None.
Unplanned = Callable[[Any, Sequence[Any], Any, Sequence[Signature]], Any]


class WeightKind(NamedTuple):
    """What a program must know of weights that Bitlane laid out."""

    device: Device
    type: BlockFormat | DType
    shape: Shape
    nbytes: int

    def operand(self) -> ops.Operand:
        buffer = Buffer(self.nbytes, Role.WEIGHT, self.device.name)
        if isinstance(self.type, BlockFormat):
            return Packed(buffer, self.type, self.shape)
        return Tensor.dense(buffer, self.shape, self.type)


@dataclass(frozen=True, slots=True)
class _Program:
    executable: Executable
    out_shape: Shape
    arena_shape: Shape | None  # in elements of the first array
    # Each input's index, and the distances from its address to out's between which the two may share bytes.
    overlaps: list[tuple[int, int, int]]
    # Each array that may lack memory: its library, its index, and how far it reaches past its address.
    reaches: list[tuple[Library, int, int]]
    has_stream: bool
    kernel: str  # of the last node


@dataclass(slots=True)
class _Sighting:
    program: _Program | None = None
    is_first: bool = True


@lru_cache(CACHED_PROGRAMS)
def _sighting(*key: Any) -> _Sighting:
    return _Sighting()


def call(
    op: Op,
    constant: Hashable,
    arrays: Sequence[Any],
    out: Any = None,
    weight: tuple[int, WeightKind] | None = None,
    unplanned: Unplanned | None = None,
) -> Any:
    """A new result, and any scratch, come from the first array's library. `weight` is the op's last operand."""
    first, addresses = arrays[0], []
    library = reader = LIBRARIES[kind := type(first)]
    key: list[Any] = [op, constant, weight and weight[1], out is not None]
    if out is not None:
        arrays = (*arrays, out)
    for array in arrays:
        if type(array) is not kind:
            reader = LIBRARIES[kind := type(array)]
        address, signature = reader.inspect(array)
        addresses.append(address)
        key.append(signature)
    sighting = _sighting(*key)
    if not (program := sighting.program):
        is_first, sighting.is_first = sighting.is_first, False
        if unplanned and is_first and (result := unplanned(constant, arrays, out, key[4:])) is not None:
            return result
        program = sighting.program = _program(*key)
    for owner, index, reach in program.reaches:
        owner.check_memory(arrays[index], addresses[index] + reach)
    if out is None:
        out, address = library.empty(first, program.out_shape)
        addresses.append(address)
    else:
        reader.before_write(out)
        for index, nearest, farthest in program.overlaps:
            if nearest < address - addresses[index] < farthest:
                program = _program(*key, staged=True)
                break
    if weight:
        addresses.append(weight[0])
    if program.arena_shape:
        _arena, address = library.empty(first, program.arena_shape)
        addresses.append(address + -address % ALIGNMENT)
    program.executable.run(addresses, library.stream(first) if program.has_stream else None)
    return out


def program_for(op: Op, constant: Hashable, arrays: Sequence[Any], out: Any) -> _Program:
    """What `call` would run for arrays that do not overlap `out`."""
    return _program(op, constant, None, True, *(LIBRARIES[type(a)].inspect(a)[1] for a in (*arrays, out)))


@lru_cache(CACHED_PROGRAMS)
def _program(
    op: Op, constant: Hashable, weight: WeightKind | None, has_out: bool, *signatures: Signature, staged: bool = False
) -> _Program:
    """A `staged` program finishes its result in the arena before it touches `out`."""
    views = [_view(*signature) for signature in signatures]
    device = _common_device({view.buffer.device for view in views}, weight)
    inputs, given = (views[:-1], views[-1]) if has_out else (views, None)
    if given and given.size and any(n > 1 and not step for n, step in zip(given.shape, given.strides, strict=True)):
        raise BitlaneError("the destination is broadcast, so its elements share memory; give one that is not")
    weights = [weight.operand()] if weight else []
    with ops.trace() as nodes:
        out = op(constant, None if staged else given, *inputs, *weights)
        if staged and given:
            out = ops.copy(out, given)
    if not given:
        out.buffer.role, out.buffer.alignment = Role.EXTERNAL, ADDRESS_CLASSES
    plan = Plan(nodes, Placer([device]))
    executable = plan.link_external([operand.buffer for operand in (*inputs, out, *weights)])
    arena_bytes = plan.arena_bytes[device]
    arena_shape = (ceil_div(arena_bytes + ALIGNMENT, inputs[0].itemsize),) if plan.offsets[device] else None
    overlaps = [(index, *_overlap(view, out)) for index, view in enumerate(inputs)]
    reaches = [
        (library, index, view.buffer.nbytes)
        for index, ((library, *_), view) in enumerate(zip(signatures, views, strict=True))
        if library.may_lack_memory and view.size
    ]
    kernel = plan.placed[-1].kernel.name if plan.placed else ""
    return _Program(executable, out.shape, arena_shape, overlaps, reaches, not device.shares_host_memory, kernel)


def _view(library: Library, address_class: int, *layout: Any) -> Tensor:
    """The buffer's address counts from the array's first element, whose own address each run supplies."""
    dtype, shape, strides, device = library.describe(*layout)
    low, high = byte_span(shape, strides, dtype.itemsize)
    start = (address_class + low) | ADDRESS_CLASSES
    return Tensor(Buffer(high - low, Role.EXTERNAL, device, low, alignment=start & -start), dtype, shape, strides, -low)


def _overlap(source: Tensor, out: Tensor) -> tuple[int, int]:
    start = source.buffer.address - out.buffer.address
    return start - out.buffer.nbytes, start + source.buffer.nbytes


def _common_device(names: set[str], weight: WeightKind | None) -> Device:
    if len(names) > 1:
        raise BitlaneError(f"the arrays are on {' and '.join(sorted(names))}; move them to one device")
    (name,) = names
    if not weight:
        return open_device(name)
    if name != (HOST if weight.device.shares_host_memory else weight.device.name.partition("@")[0]):
        raise BitlaneError(f"the weights are on {weight.device} and the arrays on {name}; move either with .to()")
    return weight.device
