"""What a file holds, the memory that it needs, and whether it runs here, all without reading its weights."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bitlane import models
from bitlane.engine import Settings
from bitlane.engine.budget import Budget
from bitlane.engine.fit import fit
from bitlane.engine.runner import wanted_budget
from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import GgufFile, require_model
from bitlane.models.decoder import Decoder
from bitlane.models.parameters import Parameters, Use
from bitlane.text.chat import TEMPLATE_KEY
from bitlane.text.tokenizer import Tokenizer

Report = dict[str, Any]


def contents(file: GgufFile) -> Report:
    tensors = [
        {"name": name, "shape": stored.shape, "type": stored.type, "bytes": stored.blocks.size}
        for name, stored in file.stored.items()
    ]
    types: Counter[str] = Counter()
    for stored in file.stored.values():
        types[stored.type] += math.prod(stored.shape)
    nbytes = sum(stored.blocks.size for stored in file.stored.values())
    return {
        "path": str(file.path),
        "architecture": file.metadata.get("general.architecture"),
        "weights": types.total(),
        "bytes": nbytes,
        "bits_per_weight": 8 * nbytes / max(1, types.total()),
        "weights_by_type": dict(types.most_common()),
        "has_chat_template": TEMPLATE_KEY in file.metadata,
        "tensors": tensors,
    }


def sizes(decoder: Decoder) -> Report:
    shape = {"layers": len(decoder.layers), "width": decoder.settings.width, "vocabulary": decoder.vocabulary}
    return shape | {"trained_context": decoder.trained_context}


def prospects(file: GgufFile, settings: Settings) -> Report:
    """As far as it gets, with the refusal that `run` would give."""
    report: Report = {}
    try:
        require_model(file)
        report |= sizes(models.build(Parameters(file)))
        wanted = wanted_budget(file, settings)
        report |= _memory(wanted)
        report |= _memory(budget := fit(wanted, settings))
        Tokenizer.from_metadata(file.metadata)
    except BitlaneError as error:
        return report | {"runs": False, "refusal": str(error)}
    return report | {"runs": True, "device": str(budget)}


def _memory(budget: Budget) -> Report:
    """For one sequence."""
    one = replace(budget, parallel=1, pool_tokens=0, more_slots=0, wanted_window_pages=0)
    held: Counter[str] = Counter()
    counts = one.counts
    for need in {need.identity: need for need in one.needs}.values():
        part = {Use.CACHE: "cache", Use.WINDOW: "cache", Use.STATE: "states"}.get(need.use, "weights")
        held[part] += need.operand.nbytes * counts.get(need.use, 1)
    total = sum(map(one.bytes_on, one.devices))
    return {"context": one.context, "memory_bytes": {**held, "working": max(0, total - held.total())}}


def folded(tensors: list[Report]) -> list[Report]:
    """A row for the tensors that differ only in their layer and type."""
    alike = defaultdict(list)
    for tensor in tensors:
        alike[re.sub(r"(?<=\.)\d+(?=\.)", "N", tensor["name"], count=1), tensor["shape"]].append(tensor)
    return [
        group[0] if len(group) == 1 else {"name": name, "shape": shape, "type": counted(t["type"] for t in group)}
        for (name, shape), group in alike.items()
    ]


def counted(names: Iterator[str]) -> str:
    return ", ".join(f"{name} x {count}" for name, count in Counter(names).most_common())


def size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"


def lines(report: Report) -> Iterator[str]:
    weights = report["weights"]
    yield f"file: {report['path']}"
    yield f"architecture: {report['architecture']}, {'with a' if report['has_chat_template'] else 'no'} chat template"
    if "layers" in report:
        shape = "{layers} layers of width {width:,}, {vocabulary:,} tokens, trained context {trained_context:,}"
        yield f"shape: {shape.format_map(report)}"
    yield f"weights: {weights:,} in {size(report['bytes'])}, {report['bits_per_weight']:.2f} bits a weight"
    if weights:
        shares = (f"{type} {count / weights:.1%}" for type, count in report["weights_by_type"].items())
        yield f"types: {', '.join(shares)}"
    if memory := report.get("memory_bytes"):
        parts = ", ".join(f"{part} {size(nbytes)}" for part, nbytes in memory.items())
        yield f"memory at a context of {report['context']:,}: {size(sum(memory.values()))} ({parts})"
    if "refusal" in report:
        yield f"runs here: no, {report['refusal']}"
    else:
        yield f"runs here: yes, on {report['device']}, with a context of {report['context']:,}"
