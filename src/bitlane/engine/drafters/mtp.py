"""Qwen3.5's block for multi-token prediction: one more layer, fed with a token and the state that chose it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bitlane import ops
from bitlane.engine.drafters.base import Network, Pass, Proposal
from bitlane.models import qwen35, qwen35moe
from bitlane.models.attention import AttentionSettings
from bitlane.models.decoder import Decoder, Embedding
from bitlane.models.experts import ExpertSettings
from bitlane.models.keys import unsupported
from bitlane.models.layers import FeedForward, Linear, Norm, ShortConv
from bitlane.models.layouts import plain_layout
from bitlane.models.parameters import Parameters
from bitlane.models.settings import hidden_width
from bitlane.tensor import F32, Tensor

ARCHITECTURES = ("qwen35", "qwen35moe")


class Delay(ShortConv):
    """Gives each row the one before it, and the first of all zeros."""

    def __init__(self, p: Parameters, width: int) -> None:
        self.taps, self.bias, self.silu = p.constant("delay", np.tile(np.array([1, 0], F32), (width, 1))), None, False
        self.states = p.states("latest_state", width, 1)

    def latest(self, batch: ops.Batch) -> Tensor:
        return ops.get_rows(self.states.reshape(*self.states.shape[:2]), batch.sources)


class Mtp(Network):
    NAME = "MTP"
    usual = 6

    def __init__(self, p: Parameters, target: Decoder) -> None:
        s = target.settings
        if p.keys.architecture not in ARCHITECTURES:
            raise unsupported(p.file, f"the prediction block of a {p.keys.architecture}")
        p.keys.require("nextn_predict_layers", 1)
        p = replace(p, file=plain_layout(p.file)).of_layer(s.depth)
        keys = p.keys.of_layer(s.depth)
        self.target, self.taps, self.delay = target, [s.depth], Delay(p, s.width)
        self.token_norm, self.state_norm = (Norm(p, f"nextn.{name}", s.width, s.eps) for name in ("enorm", "hnorm"))
        self.join = Linear(p, "nextn.eh_proj", s.width, 2 * s.width)
        feed_forward = (
            qwen35moe.RoutedAndShared(p, s.width, ExpertSettings.read(keys))
            if p.has("ffn_gate_inp.weight")
            else FeedForward(p, s.width, hidden_width(keys))
        )
        self.layer = qwen35.block(p, s, AttentionSettings.read(keys), feed_forward)

        def has(name: str) -> bool:
            return p.has(f"nextn.{name}.weight")

        self.embed = Embedding(p, "nextn.embed_tokens", s.vocabulary, s.width) if has("embed_tokens") else target.embed
        self.norm = Norm(p, "nextn.shared_head_norm", s.width, s.eps) if has("shared_head_norm") else target.norm
        self.head = (
            Linear(p, "nextn.shared_head_head", s.vocabulary, s.width) if has("shared_head_head") else target.output
        )
        # A file of its own repeats the target's embedding, norm and head.
        p.used.update(name for name in p.file.stored if not name.startswith(p.prefix))
        p.refuse_unused(skipped_blocks=range(0))

    def follow(self, streams: Sequence[Tensor], batch: ops.Batch) -> None:
        self._run(batch.tokens, self.delay(self.target.norm(*streams), batch), batch)

    def propose(self, rows: Pass) -> Proposal:
        state = self.norm(self._run(rows.tokens, self.delay.latest(rows.batch), rows.batch))
        self.delay(state, rows.batch)
        return Proposal(rows.best(self.head(state)).reshape(-1, 1))

    def _run(self, tokens: Tensor, states: Tensor, batch: ops.Batch) -> Tensor:
        embedded = self.token_norm(self.embed(tokens))
        return self.layer(self.join(ops.concat([embedded, self.state_norm(states)], axis=1)), batch)
