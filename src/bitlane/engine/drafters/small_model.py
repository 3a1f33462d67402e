"""Any smaller model with the target's vocabulary."""

from collections.abc import Sequence

from bitlane import models, ops
from bitlane.engine.drafters.base import Network, Pass, Proposal
from bitlane.files.gguf_file import require_model
from bitlane.models.decoder import Decoder
from bitlane.models.parameters import Parameters
from bitlane.tensor import Tensor


class SmallModel(Network):
    NAME = "draft model"
    usual, follows_cheaply = 8, False

    def __init__(self, p: Parameters, target: Decoder) -> None:
        require_model(p.file)
        self.decoder = models.build(p)

    def follow(self, streams: Sequence[Tensor], batch: ops.Batch) -> None:
        self.decoder.run(self.decoder.embed(batch.tokens), batch)

    def propose(self, rows: Pass) -> Proposal:
        *_, x = self.decoder.run(self.decoder.embed(rows.tokens), rows.batch)
        self.decoder.head(x, logits := Tensor.empty((rows.batch.rows, self.decoder.vocabulary)))
        return Proposal(rows.best(logits).reshape(-1, 1))
