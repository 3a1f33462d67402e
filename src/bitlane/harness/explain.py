"""Where each node runs, on which kernel, and why not on a faster one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from bitlane.backends import Device
from bitlane.engine import Runner
from bitlane.engine.programs import Kind
from bitlane.graph import Plan
from bitlane.graph.place import Fetch
from bitlane.harness.summary import counted, size
from bitlane.models.parameters import Use
from bitlane.ops import Family, Projection
from bitlane.quants import Packed
from bitlane.tensor import Role


def explain_plans(plans: Sequence[Plan], device: Device) -> dict[str, Any]:
    """Of plans that run one after another. Densify copies are listed, but not counted among the nodes."""
    all_placed = [placed for plan in plans for placed in plan.placed]
    splits = len(list(groupby(placed.device for placed in all_placed)))
    nodes = [placed for placed in all_placed if not placed.densifies]
    off = Counter(placed.node.NAME for placed in nodes if placed.device is not device)
    copies = [placed.node.writes()[0].nbytes for placed in all_placed if placed.densifies]
    by_op = f" ({', '.join(f'{op} x {count}' for op, count in off.items())})" if off else ""
    return {
        "summary": f"{len(nodes)} nodes, {off.total()} off {device}{by_op}, {splits} split{'s' * (splits != 1)}",
        "nodes": len(nodes),
        "off_device": off.total(),
        "splits": splits,
        "fallbacks": sum(len(plan.fallbacks) for plan in plans),
        "strided_products": sum(isinstance(p.node, Projection) and _is_strided(p.node) for p in nodes),
        "densify_copies": len(copies),
        "densify_bytes": sum(copies),
        "streamed_bytes": sum(item.source.nbytes for plan in plans for item in plan.items if isinstance(item, Fetch)),
        "arena_bytes": {
            owner.name: nbytes
            for owner in plans[0].arena_bytes
            if (nbytes := max(plan.arena_bytes[owner] for plan in plans))
        },
        "placement": [
            {
                "op": placed.node.NAME,
                "node": str(placed.node),
                "device": placed.device.name,
                "kernel": placed.kernel.name,
                "fallback": placed.device is not placed.home,
                "densify": placed.densifies,
                "refused": [{"by": name, "reason": reason} for name, reason in placed.refusals],
            }
            for placed in all_placed
        ],
    }


def _is_strided(node: Projection) -> bool:
    """Whether it reads a slice of wider rows, as Mamba's time step does, with no copy."""
    return not node.gate and node.x.nbytes < node.x.buffer.nbytes and node.x.buffer.role is Role.TRANSIENT


def explain(runner: Runner) -> dict[str, Any]:
    """The prefill graph is that of a whole micro-batch. Each graph carries the memory that the model holds."""
    held: dict[str, Counter[str]] = {}
    widened: Counter[str] = Counter()
    for need in {(need.operand.buffer.device, need.identity): need for need in runner.needs}.values():
        kind = {Use.CACHE: "cache", Use.WINDOW: "cache", Use.STATE: "state"}.get(need.use, "weights")
        held.setdefault(need.operand.buffer.device, Counter())[kind] += need.operand.buffer.nbytes
        if isinstance(weight := need.operand, Packed) and weight.widened_from:
            widened[weight.format.name] += weight.buffer.nbytes - weight.nbytes
    programs = runner.programs
    return {
        body.family.name.lower(): {
            "tokens": body.rows,
            **explain_plans([programs[kind].plan for kind in (body, *programs.after(body.family))], runner.device),
            "memory_bytes": held,
            "widened_extra_bytes": dict(widened),
        }
        for body in (programs.largest(Family.PREFILL), Kind(Family.DECODE, 1))
        if body.family
    }


def node_lines(report: dict[str, Any]) -> Iterator[str]:
    for phase, graph in report.items():
        yield f"{phase} graph, batch of {graph['tokens']}:"
        for index, row in enumerate(graph["placement"]):
            yield f"{index:5}  {row['device']}  {row['kernel']}{' (densify)' * row['densify']}  {row['node']}"
            yield from (f"         not {refusal['by']}: {refusal['reason']}" for refusal in row["refused"])
        yield ""


def summary_lines(report: dict[str, Any]) -> Iterator[str]:
    for phase, graph in report.items():
        rows = graph["placement"]
        yield f"{phase}: {graph['summary']}"
        yield f"  kernels: {counted(row['kernel'] for row in rows if not row['densify'])}"
        if graph["strided_products"]:
            yield f"  {graph['strided_products']} products read a slice of wider rows where it lies"
        if graph["densify_copies"]:
            yield f"  {graph['densify_copies']} densify copies, {graph['densify_bytes']:,} bytes"
        if graph["streamed_bytes"]:
            yield f"  {size(graph['streamed_bytes'])} of the CPU's weights are streamed to the GPU"
        causes = Counter(
            f"  {row['op']} is on {row['device']}, not {row['refused'][0]['by']}: {row['refused'][0]['reason']}"
            for row in rows
            if row["fallback"]
        )
        yield from (f"{cause} (x {count})" for cause, count in causes.items())
    for device, held in report["decode"]["memory_bytes"].items():
        arena = max(graph["arena_bytes"].get(device, 0) for graph in report.values())
        sizes = {"weights": 0, "cache": 0, **held, "arena": arena}
        yield f"memory on {device}: {', '.join(f'{kind} {size(nbytes)}' for kind, nbytes in sizes.items())}"
    if widened := report["decode"]["widened_extra_bytes"]:
        extra = size(sum(widened.values()))
        yield f"widened without loss, for speed: {', '.join(sorted(widened))}; --disable widen saves {extra}"
