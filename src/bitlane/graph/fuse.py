"""The fusion pass: rewrites that save launches and trips through memory.

Every transient has one writer, so a rule may read a node's operands at any later place in the list. A rewrite is
kept only if the device that it belongs on has a kernel for it, so fusing never causes a fallback.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

from bitlane import ops
from bitlane.graph.place import Placer
from bitlane.ops import Node
from bitlane.ops.prepare_attention import in_general
from bitlane.quants import is_quantized
from bitlane.tensor import Buffer, Role, Tensor

NodeT = TypeVar("NodeT", bound=Node)


class Rewrite(NamedTuple):
    fused: Node  # takes the place of the node that the rule was given
    absorbed: Sequence[Node] = ()  # other nodes that must go; those that only lose their readers go by themselves
    goes_before: bool = False  # the given node stays, after the fused one


class _ByExpert(NamedTuple):
    x: Tensor
    table: Tensor  # with a row for each expert
    ids: Tensor  # one for each row of x


_Accesses = list[tuple[Buffer, bool]]


def _accesses(node: Node) -> _Accesses:
    """Each operand's buffer, and whether the node writes it."""
    written = node.WRITES + node.UPDATES
    return [(operand.buffer, field in written) for field, operand in node.operands()]


class _Uses:
    def __init__(self, nodes: Sequence[Node], accesses: Callable[[Node], _Accesses]) -> None:
        self.place = {node: place for place, node in enumerate(nodes)}
        self.writer: dict[Buffer, Node] = {}
        self.readers: dict[Buffer, list[Node]] = defaultdict(list)
        for node in nodes:
            for buffer, is_written in accesses(node):
                if is_written:
                    self.writer[buffer] = node
                else:
                    self.readers[buffer].append(node)

    def producer(self, tensor: Tensor, op: type[NodeT]) -> NodeT | None:
        """The node of this op whose whole result is `tensor`, in any shape."""
        node = self.writer.get(tensor.buffer)
        whole = tensor.buffer.role is Role.TRANSIENT and tensor.nbytes == tensor.buffer.nbytes and tensor.is_dense
        return node if isinstance(node, op) and whole else None

    def private_producer(self, tensor: Tensor, op: type[NodeT]) -> NodeT | None:
        return self.producer(tensor, op) if len(self.readers[tensor.buffer]) == 1 else None

    def is_wanted(self, node: Node) -> bool:
        return any(self.readers[out.buffer] or out.buffer.role is not Role.TRANSIENT for out in node.writes())

    def only_reader(self, node: Node) -> Node | None:
        """Apart from those that were fused away."""
        readers = {reader for out in node.writes() for reader in self.readers[out.buffer] if self.is_wanted(reader)}
        return readers.pop() if len(readers) == 1 else None

    def without_bias(self, tensor: Tensor) -> tuple[Tensor, Tensor | None]:
        """What it was before one vector was added to every row, and that vector; or else itself."""
        total = self.producer(tensor, ops.Add)
        if total and total.b.buffer.role is Role.WEIGHT and total.b[0].nbytes == total.b.buffer.nbytes:
            return total.a.reshape(*tensor.shape), total.b[0].reshape(*tensor.shape[1:])
        return tensor, None

    def by_expert(self, tensor: Tensor, op: type[ops.Elementwise]) -> _ByExpert | None:
        """If it was made by this op, from some x and the rows of a table that experts' ids pick."""
        node = self.private_producer(tensor, op)
        lookup = node and self.writer.get(node.b.buffer)
        if node and isinstance(lookup, ops.GetRows) and isinstance(lookup.table, Tensor):
            is_routed = isinstance(self.writer.get(lookup.ids.buffer), ops.Route)
            return _ByExpert(node.a, lookup.table, lookup.ids) if is_routed else None
        return None


def _conv_update(conv: ops.CausalConv, uses: _Uses) -> Rewrite | None:
    match uses.producer(conv.window, ops.Concat):
        case ops.Concat(parts=(histories, x), axis=1) if regroup := uses.producer(histories, ops.Copy):
            lookup = uses.writer.get(regroup.source.buffer)
            if isinstance(lookup, ops.GetRows) and lookup.table.buffer is conv.states.buffer:
                shared = {field: value for field, value in vars(conv).items() if field != "window"}
                return Rewrite(ops.ConvUpdate(**shared, x=x.T))
    return None


def _conv_gates(product: ops.Mul, uses: _Uses) -> Rewrite | None:
    conv = uses.private_producer(product.b, ops.ConvUpdate)
    if conv and (gated := uses.producer(conv.x, ops.Mul)):
        return Rewrite(replace(conv, out=product.out, output_gate=product.a, input_gate=gated.a, x=gated.b), [conv])
    return None


def _prepare_attention(attention: ops.Attention, uses: _Uses) -> Rewrite | None:
    """A cache that several layers read is stored ahead of the first."""
    caches = attention.keys.buffer, attention.values.buffer
    q, (keys, values) = uses.private_producer(attention.q, ops.Rope), map(uses.writer.get, caches)
    fused = in_general(q) if q else ops.PrepareAttention(None, None, None, None, None, None, None, attention.batch)
    absorbed: list[Node] = [q] if q else []
    is_first = all(uses.readers[cache][0] is attention for cache in caches)
    if is_first and isinstance(keys, ops.StoreCache) and isinstance(values, ops.StoreCache):
        k = uses.producer(keys.x, ops.Rope) if q else None
        if q and (not k or vars(k) != vars(replace(q, out=k.out, x=k.x, temperature=None))):
            return None
        fused = replace(
            fused, keys=keys.cache, values=values.cache, k=k.x if k else keys.x, v=values.x, batch=keys.batch
        )
        absorbed += [keys, values]
    for name in ("q", "k", "v"):
        fused = _with_norm_and_bias(fused, name, uses)
    return Rewrite(fused, absorbed, goes_before=True) if absorbed else None


def _with_norm_and_bias(node: ops.PrepareAttention, name: str, uses: _Uses) -> ops.PrepareAttention:
    if not (x := getattr(node, name)):
        return node
    changes: dict[str, Any] = {}
    norm = uses.producer(x, ops.RmsNorm)
    if norm and norm.is_plain and norm.x.shape == x.shape and node.eps in (0, norm.eps):
        x, changes = norm.x, {f"{name}_norm": norm.weight, "eps": norm.eps}
    changes[name], changes[f"{name}_bias"] = uses.without_bias(x)
    return replace(node, **changes)


def _gate(projection: ops.Projection, uses: _Uses) -> Rewrite | None:
    if gated := uses.private_producer(projection.x, ops.Gated):
        gate, x = gated.a.try_reshape(*projection.x.shape), gated.b.try_reshape(*projection.x.shape)
        if gate and x:
            return Rewrite(replace(projection, gate=gate, x=x, curve=gated.CURVE))
    return None


def _norm(projection: ops.Projection, uses: _Uses) -> Rewrite | None:
    norm = uses.producer(projection.x, ops.RmsNorm)
    if norm and norm.is_plain and (x := norm.x.try_reshape(*projection.x.shape)):
        return Rewrite(replace(projection, x=x, norm=norm.weight, eps=norm.eps))
    return None


def _residual(total: ops.Add, uses: _Uses) -> Rewrite | None:
    if (product := uses.private_producer(total.b, ops.MulMat)) and not product.residual:
        return Rewrite(replace(product, outs=(total.out,), residual=total.a), [product])
    if (mix := uses.private_producer(total.b, ops.MixExperts)) and not mix.residual:
        return Rewrite(replace(mix, out=total.out, residual=total.a), [mix])
    if (update := uses.private_producer(total.b, ops.AddLowRank)) and update.outs == (total.b,):
        return Rewrite(replace(update, outs=(total.out,), residual=total.a), [update])
    norm = uses.private_producer(total.b, ops.RmsNorm)
    if norm and not norm.residual and (residual := total.a.try_reshape(*norm.x.shape)):
        return Rewrite(replace(norm, out=total.out.reshape(*norm.x.shape), residual=residual), [norm])
    return None


def _factor(product: ops.Mul, uses: _Uses) -> Rewrite | None:
    norm = uses.private_producer(product.a, ops.RmsNorm)
    if norm and norm.residual and not norm.factor and not any(product.b.strides):
        return Rewrite(replace(norm, out=product.out.reshape(*norm.x.shape), factor=product.b[0, :1]), [norm])
    return None


def _router_bias(route: ops.Route, uses: _Uses) -> Rewrite | None:
    logits, bias = uses.without_bias(route.logits)
    return Rewrite(replace(route, logits=logits, logit_bias=bias)) if bias else None


def _swiglu_biases(swiglu: ops.ClampedSwiglu, uses: _Uses) -> Rewrite | None:
    gate, x = uses.by_expert(swiglu.gate, ops.Add), uses.by_expert(swiglu.x, ops.Add)
    if gate and x and gate.ids == x.ids:
        return Rewrite(replace(swiglu, gate=gate.x, x=x.x, ids=x.ids, gate_biases=gate.table, x_biases=x.table))
    return None


def _expert_terms(mix: ops.MixExperts, uses: _Uses) -> Rewrite | None:
    fused, shape = mix, mix.routed.shape
    if biased := uses.by_expert(mix.routed, ops.Add):
        fused = replace(mix, routed=biased.x.reshape(*shape), ids=biased.ids.reshape(*shape[:2]), biases=biased.table)
    if (scaled := uses.by_expert(fused.routed, ops.Mul)) and scaled.table.shape[1] == 1:
        fused = replace(fused, routed=scaled.x.reshape(*shape), ids=scaled.ids.reshape(*shape[:2]), scales=scaled.table)
    return Rewrite(fused) if fused is not mix else None


def _shared_input(projection: ops.Projection, uses: _Uses) -> Rewrite | None:
    def source(node: ops.Projection) -> tuple[object, ...]:
        weight = node.weights[0]
        rest = {field: value for field, value in vars(node).items() if field not in ("outs", "weights")}
        return rest, is_quantized(weight), weight.buffer.device

    readers = dict.fromkeys(uses.readers[projection.x.buffer])
    group = [node for node in readers if isinstance(node, ops.Projection) and source(node) == source(projection)]
    if len(group) < 2 or group[0] is not projection:
        return None
    outs, weights = sum((node.outs for node in group), ()), sum((node.weights for node in group), ())
    return Rewrite(replace(projection, outs=outs, weights=weights), group[1:])


def _sibling_updates(update: ops.AddLowRank, uses: _Uses) -> Rewrite | None:
    """The adapters of the matrices of one projection."""
    projection = uses.producer(update.xs[0], ops.MulMat)
    readers = dict.fromkeys(
        reader for out in (projection.outs if projection else ()) for reader in uses.readers[out.buffer]
    )
    group = [
        node
        for node in readers
        if isinstance(node, ops.AddLowRank)
        and not node.residual
        and all(uses.writer.get(operand.buffer) is projection for operand in (*node.bases, *node.xs))
    ]
    if len(group) < 2 or group[0] is not update:
        return None
    outs, bases, xs, factors = zip(*(each for node in group for each in node.updates()), strict=True)
    return Rewrite(ops.AddLowRank(outs, bases, xs, factors), group[1:])


def _conv_chain(source: ops.MulMat | ops.AddLowRank, uses: _Uses) -> Rewrite | None:
    """Only for one token of a reply, which is never replayed."""
    for conv in (reader for out in source.outs for reader in uses.readers[out.buffer]):
        if isinstance(conv, ops.ConvUpdate) and not conv.input_gate and conv.batch.rows == 1:
            return Rewrite(ops.ConvChain(source, conv), [conv]) if conv.batch.family is ops.Family.DECODE else None
    return None


def _shared_expert(routed: ops.MulMatIndexed, uses: _Uses) -> Rewrite | None:
    """An earlier product can wait for this one if their results meet in the same node."""
    reader = uses.only_reader(routed)
    for shared in (uses.writer.get(operand.buffer) for operand in (reader.reads() if reader else ())):
        if (
            isinstance(shared, ops.MulMat)
            and uses.only_reader(shared) is reader
            and uses.place[shared] < uses.place[routed]
            and len({weight.buffer.device for weight in (*routed.weights, *shared.weights)}) == 1
        ):
            return Rewrite(ops.RoutedAndShared(routed, shared), [shared])
    return None


# One pass each, in this order.
RULES: list[tuple[Any, Callable[[Any, _Uses], Rewrite | None]]] = [
    (ops.CausalConv, _conv_update),
    (ops.Mul, _conv_gates),
    (ops.Attention, _prepare_attention),
    (ops.Route, _router_bias),
    (ops.ClampedSwiglu, _swiglu_biases),
    (ops.MixExperts, _expert_terms),
    (ops.Add, _residual),
    (ops.Mul, _factor),
    (ops.Projection, _gate),
    (ops.Projection, _shared_input),
    (ops.Projection, _gate),  # again, for a product that an adapter read too
    (ops.Projection, _norm),
    (ops.AddLowRank, _sibling_updates),
    (ops.MulMat | ops.AddLowRank, _conv_chain),
    (ops.MulMatIndexed, _shared_expert),  # the down projections
    (ops.MulMatIndexed, _shared_expert),  # and then those that feed them
]


def fuse(nodes: Sequence[Node], placer: Placer) -> list[Node]:
    accesses = cache(_accesses)  # most nodes outlast most passes
    uses = _Uses(nodes, accesses)
    for op, rule in RULES:
        matches = (node for node in nodes if isinstance(node, op))
        if rewrites := {node: new for node in matches if (new := rule(node, uses)) and placer.accepts(new.fused)}:
            absorbed = {node for rewrite in rewrites.values() for node in rewrite.absorbed}
            nodes = [new for node in nodes if node not in absorbed for new in _rewritten(node, rewrites.get(node))]
            uses = _Uses(nodes, accesses)
    return _without_unread(nodes)


def _rewritten(node: Node, rewrite: Rewrite | None) -> list[Node]:
    if not rewrite:
        return [node]
    return [rewrite.fused, node] if rewrite.goes_before else [rewrite.fused]


def _without_unread(nodes: Sequence[Node]) -> list[Node]:
    kept: list[Node] = []
    read: set[Buffer] = set()
    for node in reversed(nodes):
        if any(out.buffer in read or out.buffer.role is not Role.TRANSIENT for out in node.writes()):
            kept.append(node)
            read.update(operand.buffer for operand in node.reads())
    return kept[::-1]
