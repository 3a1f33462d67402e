"""Where each node runs, on which kernel, and why not on a faster one."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from bitlane.backends import Device
from bitlane.engine import Runner
from bitlane.engine.snapshots import SNAPSHOTS
from bitlane.graph import Plan
from bitlane.models.parameters import Use


def explain_plan(plan: Plan, device: Device) -> dict[str, Any]:
    """Densify copies are listed, but not counted among the nodes."""
    nodes = [placed for placed in plan.placed if not placed.densifies]
    off = Counter(placed.node.NAME for placed in nodes if placed.device is not device)
    copies = [placed.node.writes()[0].nbytes for placed in plan.placed if placed.densifies]
    by_op = f" ({', '.join(f'{op} x {count}' for op, count in off.items())})" if off else ""
    splits = f"{plan.splits} split{'s' * (plan.splits != 1)}"
    return {
        "summary": f"{len(nodes)} nodes, {off.total()} off {device}{by_op}, {splits}",
        "nodes": len(nodes),
        "off_device": off.total(),
        "splits": plan.splits,
        "fallbacks": len(plan.fallbacks),
        "densify_copies": len(copies),
        "densify_bytes": sum(copies),
        "arena_bytes": {owner.name: nbytes for owner, nbytes in plan.arena_bytes.items() if nbytes},
        "placement": [
            {
                "node": str(placed.node),
                "device": placed.device.name,
                "kernel": placed.kernel.name,
                "densify": placed.densifies,
                "refused": [{"by": name, "reason": reason} for name, reason in placed.refusals],
            }
            for placed in plan.placed
        ],
    }


def explain(runner: Runner) -> dict[str, Any]:
    """The prefill graph is that of a whole micro-batch. Each graph carries the memory that the model holds."""
    held: dict[str, Counter[str]] = {}
    for need in {(need.operand.buffer.device, need.operand.buffer.name): need for need in runner.needs}.values():
        kind = {Use.CACHE: "cache", Use.STATE: "state"}.get(need.use, "weights")
        held.setdefault(need.operand.buffer.device, Counter())[kind] += need.operand.buffer.nbytes
    for device, state in runner.states.items():
        held[device.name]["snapshots"] = SNAPSHOTS * state.nbytes
    return {
        phase: {"tokens": tokens, **explain_plan(runner.program(tokens).plan, runner.device), "memory_bytes": held}
        for phase, tokens in (("prefill", runner.micro_batch), ("decode", 1))
    }


def explanation_lines(report: dict[str, Any]) -> Iterator[str]:
    """The long lists come first, so that the summaries stay on the screen."""
    for phase, graph in report.items():
        yield f"{phase} graph, batch of {graph['tokens']}:"
        for index, row in enumerate(graph["placement"]):
            yield f"{index:5}  {row['device']}  {row['kernel']}{' (densify)' * row['densify']}  {row['node']}"
            yield from (f"         not {refusal['by']}: {refusal['reason']}" for refusal in row["refused"])
        yield ""
    for phase, graph in report.items():
        yield f"{phase}: {graph['summary']}"
        yield f"  {graph['densify_copies']} densify copies, {graph['densify_bytes']:,} bytes"
    for device, held in report["decode"]["memory_bytes"].items():
        arena = max(graph["arena_bytes"].get(device, 0) for graph in report.values())
        sizes = {"weights": 0, "cache": 0, **held, "arena": arena}
        yield f"memory on {device}: {', '.join(f'{kind} {nbytes / 2**20:,.1f} MiB' for kind, nbytes in sizes.items())}"
