"""Giving each node a device and a kernel, and inserting the copies and transfers that this takes."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bitlane.backends import Device, Kernel
from bitlane.errors import BitlaneError
from bitlane.graph.select import DENSIFY, Selection, select
from bitlane.ops import Compound, Copy, Family, GetRows, MulMatIndexed, Node, Operand, Projection
from bitlane.quants import Packed
from bitlane.tensor import U8, Buffer, DType, Role, Tensor


class Unsupported(BitlaneError):
    """No allowed device takes a node."""


@dataclass(eq=False)
class Placed:
    node: Node
    device: Device
    kernel: Kernel[Any, Any]
    refusals: list[tuple[str, str]]  # (kernel, reason) for each that was asked first
    home: Device  # where the node belongs; anywhere else is a fallback
    densifies: bool = False  # a copy that the placer added


@dataclass(eq=False)
class Transfer:
    source: Buffer
    source_device: Device
    destination: Buffer
    device: Device
    carrier: Device | None = field(default=None, kw_only=True)  # the GPU that moves it with a kernel, if one does


@dataclass(eq=False)
class Fetch(Transfer):
    """Of a streamed weight, which arrives in the GPU's layout."""

    weight: Operand
    ids: Tensor | None  # of the experts that will be read


@dataclass
class Placer:
    """A node belongs with its weights and state, or else with the node before it, unless a coprocessor has its op.

    If that device refuses it, it goes to the first later one in `devices` that does not.
    """

    devices: Sequence[Device]
    disabled: Collection[str] = ()
    strict: bool = False
    streamed: Mapping[Buffer, Device] = field(default_factory=dict)  # host weights, with the GPU that prompts use
    _exiles: dict[Buffer, Device] = field(default_factory=dict)  # caches and states, with where they belong
    _weight_replicas: dict[tuple[Buffer, Device], Buffer] = field(default_factory=dict)

    def device_named(self, name: str) -> Device:
        return next(device for device in self.devices if device.name == name)

    def home(self, node: Node) -> Device | None:
        for device in self.devices:
            if device.is_coprocessor and any(isinstance(node, kernel.op) for kernel in device.kernels):
                return device
        for _, operand in node.operands():
            if operand.buffer.role in (Role.WEIGHT, Role.STATE):
                moved = self.streamed if _is_prompt_product(node) else self._exiles
                return moved.get(operand.buffer) or self.device_named(operand.buffer.device)
        return None

    def exile_states(self, nodes: Sequence[Node], host: Device) -> bool:
        """Before they get memory: caches and states whose ops fall back from a GPU go to the host, or each step would
        copy them whole. So do the others of those ops. Returns whether any went."""
        while not self.strict and (stranded := [node for node in nodes if self._strands_a_state(node)]):
            for buffer in {operand.buffer for node in stranded for _, operand in node.operands()}:
                if buffer.role is Role.STATE and buffer not in self._exiles:
                    self._exiles[buffer], buffer.device = self.device_named(buffer.device), host.name
        return bool(self._exiles)

    def _strands_a_state(self, node: Node) -> bool:
        states = [operand.buffer for _, operand in node.operands() if operand.buffer.role is Role.STATE]
        gpus = [device for buffer in states if (device := self.device_named(buffer.device)).is_gpu]
        return bool(gpus) and (len(gpus) < len(states) or not select(node, gpus[0], self.disabled).kernel)

    @property
    def _first_home(self) -> Device:
        return next((device for device in self.devices if not device.is_coprocessor), self.devices[0])

    def accepts(self, node: Node) -> bool:
        """Whether the node can run where it belongs, with its operands as they are."""
        return select(node, self.home(node) or self._first_home, {*self.disabled, DENSIFY}).kernel is not None

    def place(self, nodes: Sequence[Node], first: Device | None = None) -> list[Placed | Transfer]:
        """`first` stands for the device of the node before the first."""
        schedule = _Schedule(self)
        previous = first or self._first_home
        homes = [self.home(node) for node in nodes]
        if any(home and home.is_gpu for home in homes) and any(home and _is_host(home) for home in homes):
            homes = _with_few_crossings(nodes, homes, previous)
        for index, node in enumerate(nodes):
            home = homes[index] or previous
            schedule.add(node, home, index)
            previous = previous if home.is_coprocessor else home
        schedule.send_results_home()
        return schedule.items

    def choose(self, node: Node, home: Device, index: int) -> tuple[Device, Selection]:
        earlier: list[tuple[str, str]] = []
        at_home = None
        for device in [home] if self.strict else self.devices[self.devices.index(home) :]:
            if device.is_gpu and self._exiles and any(o.buffer in self._exiles for _, o in node.operands()):
                reason = select(node, device, self.disabled)
                earlier.append((device.name, "its cache or state is on the host" if reason.kernel else reason.reason))
                continue
            selection = select(node, device, self.disabled)
            at_home = at_home or selection
            if selection.kernel:
                selection.refusals[:0] = earlier
                return device, selection
            earlier.append((device.name, selection.reason))
        assert at_home
        remedy = "; without strict mode it would run on another device" if self.strict else ""
        raise Unsupported(f"{home} refuses node {index}, {node} ({at_home.reason}){remedy}")

    def weight_replica(self, weight: Operand, device: Device) -> Buffer:
        """A fallback's copy of a weight, made once for all programs."""
        key = weight.buffer, device
        if key not in self._weight_replicas:
            owner = self.device_named(weight.buffer.device)
            if isinstance(weight, Packed):
                replica = device.pack(weight.format, owner.unpack(weight)).buffer
            else:
                whole = Tensor.dense(weight.buffer, (weight.buffer.nbytes,), U8)
                replica = device.upload(owner.download(whole)).buffer
            replica.name = weight.buffer.name
            self._weight_replicas[key] = replica
        return self._weight_replicas[key]


def _is_host(device: Device) -> bool:
    return not (device.is_gpu or device.is_coprocessor)


def _carrier(transfer: Transfer) -> Device | None:
    """A GPU's kernels reach its own memory, and the host's arena once that is pinned."""
    ends = (transfer.source, transfer.source_device), (transfer.destination, transfer.device)
    in_host_arena = any(_is_host(device) and buffer.role is Role.TRANSIENT for buffer, device in ends)
    return next((device for _, device in ends if device.is_gpu and in_host_arena), None)


def _is_prompt_product(node: Node) -> bool:
    return isinstance(node, Projection) and node.family is Family.PREFILL


def _with_few_crossings(nodes: Sequence[Node], homes: Sequence[Device | None], first: Device) -> list[Device | None]:
    """Light nodes, which read no matrix and no state, run on the host only between two of its heavy ones.

    So the experts' activation stays with them, and their results are mixed where the other terms are.
    """

    def is_heavy(node: Node) -> bool:
        has_state = any(operand.buffer.role is Role.STATE for _, operand in node.operands())
        return has_state or isinstance(node, Projection | GetRows | Compound)

    settled, light, previous = list(homes), list[int](), first
    last_gpu = next(home for home in reversed(homes) if home and home.is_gpu)
    for index, home in enumerate([*homes, last_gpu]):
        if home is None or (index < len(nodes) and not is_heavy(nodes[index])):
            light.append(index)
            continue
        for each in light if _is_host(previous) else ():
            settled[each] = home if _is_host(home) else homes[each] or home
        light, previous = [], home
    return settled


class _Schedule:
    """The placed nodes of one program so far, and which devices hold the latest bytes of each buffer."""

    def __init__(self, placer: Placer) -> None:
        self.placer = placer
        self.items: list[Placed | Transfer] = []
        self._replicas: dict[Buffer, dict[Device, Buffer]] = {}
        self._current: dict[Buffer, list[Device]] = {}
        self._dense: dict[Buffer, dict[tuple[Tensor, DType, Device], Tensor]] = defaultdict(dict)

    def add(self, node: Node, home: Device, index: int, *, densifies: bool = False) -> None:
        device, selection = self.placer.choose(node, home, index)
        assert selection.kernel
        shared = self._densify_inputs(node, selection, device, index) if selection.stand_ins else {}
        chosen = selection.node.substituted(lambda operand: shared.get(operand, operand)) if shared else selection.node
        local = chosen
        if len(self.placer.devices) > 1:
            local = self._localized(chosen, device)
        self.items.append(Placed(local, device, selection.kernel, selection.refusals, home, densifies))
        for written in chosen.writes():
            self._current[written.buffer] = [device]
            self._dense.pop(written.buffer, None)
        for operand, dense in selection.stand_ins.items():
            if operand in node.writes():
                self.add(Copy(operand, shared.get(dense, dense)), device, index, densifies=True)

    def _densify_inputs(self, node: Node, selection: Selection, device: Device, index: int) -> dict[Any, Tensor]:
        """Fill the stand-ins that are read. Returns those that an earlier copy of the same view replaces."""
        shared = {}
        for operand, dense in selection.stand_ins.items():
            if operand in node.reads():
                copies, key = self._dense[operand.buffer], (operand, dense.dtype, device)
                if key not in copies:
                    self.add(Copy(dense, operand), device, index, densifies=True)
                shared[dense] = copies.setdefault(key, dense)
        return shared

    def _localized(self, node: Node, device: Device) -> Node:
        """With operands on `device`, once the transfers that this adds are done."""
        moved: dict[Buffer, Buffer] = {}
        streamed: dict[Buffer, Operand] = {}
        for name, operand in node.operands():
            if device.is_gpu and operand.buffer in self.placer.streamed and _is_prompt_product(node):
                streamed[operand.buffer] = operand
                continue
            is_overwritten = name in node.WRITES and operand.nbytes == operand.buffer.nbytes
            if (buffer := self._bring(operand, device, is_overwritten)) is not operand.buffer:
                moved[operand.buffer] = buffer
        ids = node.ids if streamed and isinstance(node, MulMatIndexed) else None
        ids = ids and replace(ids, buffer=moved.get(ids.buffer, ids.buffer))
        for buffer, weight in streamed.items():
            nbytes = device.packed_bytes(weight) if isinstance(weight, Packed) else buffer.nbytes
            moved[buffer] = Buffer(nbytes, name=buffer.name)
            self.items.append(
                Fetch(buffer, self.placer.device_named(buffer.device), moved[buffer], device, weight, ids)
            )
        return node.substituted(lambda o: replace(o, buffer=moved.get(o.buffer, o.buffer))) if moved else node

    def _bring(self, operand: Operand, device: Device, is_overwritten: bool) -> Buffer:
        """The operand's buffer on `device`, brought up to date unless all of it is about to be overwritten."""
        buffer = operand.buffer
        if buffer.role is Role.WEIGHT:
            return buffer if buffer.device == device.name else self.placer.weight_replica(operand, device)
        if buffer.role is Role.STATE and _is_host(device) and _is_host(self.placer.device_named(buffer.device)):
            return buffer
        if buffer not in self._replicas:
            first = self.placer.device_named(buffer.device) if buffer.device else device
            self._replicas[buffer], self._current[buffer] = {first: buffer}, [first]
        return self._refresh(buffer, device, is_overwritten)

    def _refresh(self, buffer: Buffer, device: Device, is_overwritten: bool = False) -> Buffer:
        replicas, current = self._replicas[buffer], self._current[buffer]
        if device not in replicas:
            replicas[device] = Buffer(buffer.nbytes, name=buffer.name)
        if device not in current and not is_overwritten:
            transfer = Transfer(replicas[current[0]], current[0], replicas[device], device)
            transfer.carrier = _carrier(transfer) if self.placer.streamed else None  # or nothing is pinned
            self.items.insert(self._earliest_place(transfer), transfer)
            current.append(device)
        return replicas[device]

    def _earliest_place(self, transfer: Transfer) -> int:
        """A GPU hands a result to the host at once, so that the host works while the GPU goes on."""
        place, gpu = len(self.items), transfer.source_device
        while place and transfer.carrier is gpu:
            item = self.items[place - 1]
            if isinstance(item, Transfer):
                can_pass = item.carrier is gpu and item.source_device is gpu
            else:
                can_pass = item.device is gpu and all(out.buffer is not transfer.source for out in item.node.writes())
            if not can_pass:
                break
            place -= 1
        return place

    def send_results_home(self) -> None:
        for buffer in self._replicas:
            if buffer.role is not Role.TRANSIENT:
                self._refresh(buffer, self.placer.device_named(buffer.device))
