"""DSpark: DFlash, with a small correction of each draft's logits by the draft before it, and a confidence in each."""

from bitlane import ops
from bitlane.engine.drafters.base import Pass, Proposal
from bitlane.engine.drafters.dflash import DFlash
from bitlane.models.decoder import Decoder
from bitlane.models.keys import Keys
from bitlane.models.layers import Linear
from bitlane.models.parameters import Parameters
from bitlane.tensor import Tensor


class DSpark(DFlash):
    NAME = "DSpark"

    def __init__(self, p: Parameters, target: Decoder) -> None:
        super().__init__(p, target)
        rank = p.keys.columns("markov_w1.weight")
        self.hints = p.matrix("markov_w1.weight", target.vocabulary, rank)
        self.correction = Linear(p, "markov_w2", self.choices, rank)
        self.has_confidence = p.has("conf_proj.weight")
        self.confidence = Linear(p, "conf_proj", 1, target.settings.width + rank) if self.has_confidence else None

    def _idle_rows(self, keys: Keys) -> int:
        return 0 if keys.count("sample_from_anchor", True, least=0) else 1

    def propose(self, rows: Pass) -> Proposal:
        sequences, states = rows.batch.spans, self.states(rows)
        slots = rows.batch.rows // sequences
        logits = self.head(states).reshape(sequences, slots, -1)
        chain, hints = [rows.tokens.reshape(sequences, slots)[:, 0]], []
        for slot in range(self.idle_rows, slots):
            hints.append(ops.get_rows(self.hints, chain[-1]))
            chain.append(self.in_target(rows.best(ops.add(logits[:, slot], self.correction(hints[-1])))))
        tokens = _side_by_side(chain[1:]).reshape(sequences, -1)
        if not self.confidence:
            return Proposal(tokens)
        evidence = ops.concat([states.reshape(sequences, slots, -1)[:, self.idle_rows :], _side_by_side(hints)], axis=2)
        return Proposal(tokens, self.confidence(evidence.reshape(tokens.size, -1)).reshape(*tokens.shape))


def _side_by_side(parts: list[Tensor]) -> Tensor:
    """(sequences, parts, values)"""
    return ops.concat([part.reshape(part.shape[0], 1, -1) for part in parts], axis=1)
