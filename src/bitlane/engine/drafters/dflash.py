"""DFlash: Qwen3 layers that fill in a whole block of masks at once, attending to the target's states."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bitlane import ops
from bitlane.engine.drafters.base import LONGEST_DRAFT, Network, Pass, Proposal
from bitlane.models.attention import AttentionSettings, SelfAttention, read_window
from bitlane.models.decoder import Decoder, Embedding
from bitlane.models.keys import Keys, find_tensor, unsupported, unusable
from bitlane.models.layers import FeedForward, Linear, Norm
from bitlane.models.parameters import Parameters
from bitlane.models.settings import NEUTRAL_SETTINGS, DecoderSettings, hidden_width
from bitlane.tensor import I32, Tensor

# Other designs of the same architecture, by a part of a tensor's name.
OTHER_DESIGNS = {"selector_hidden": "DFlash2", "joint_proj": "a recurrent head", "lilicorr": "LiliCorr"}


class BlockLayer:
    """Its cache holds keys and values of the target's states, and past them those of the block."""

    def __init__(self, p: Parameters, s: DecoderSettings) -> None:
        keys = p.keys.of_layer(p.layer)
        own = replace(AttentionSettings.read(keys), window=read_window(keys, 0))
        self.is_causal = bool(keys.count("attention.causal", False, least=0))
        self.norms = Norm(p, "attn_norm", s.width, s.eps), Norm(p, "ffn_norm", s.width, s.eps)
        self.attention = SelfAttention(p, s, own, normed=True)
        self.feed_forward = FeedForward(p, s.width, hidden_width(keys))

    def __call__(self, x: Tensor, rows: Pass) -> Tensor:
        x = ops.add(x, self.attention(self.norms[0](x), rows.batch, None if self.is_causal else rows.whole))
        return ops.add(x, self.feed_forward(self.norms[1](x)))


class DFlash(Network):
    NAME = "DFlash"
    is_block = True

    def __init__(self, p: Parameters, target: Decoder) -> None:
        keys, width, vocabulary = p.keys, target.settings.width, target.vocabulary
        for key, neutral in NEUTRAL_SETTINGS.items():
            if key != "attention.causal":
                keys.require(key, *neutral)
        for name, design in OTHER_DESIGNS.items():
            if any(name in stored for stored in p.file.stored):
                raise unsupported(p.file, design)
        self.taps, eps = keys.value("target_layers"), keys.real("attention.layer_norm_rms_epsilon")
        self.filler = p.file.metadata.get("tokenizer.ggml.mask_token_id", -1)
        if not (isinstance(self.filler, int) and 0 <= self.filler < vocabulary):
            raise unusable(p.file, "it names no mask token")
        self.idle_rows = self._idle_rows(keys)
        self.longest = self.usual = min(keys.count("block_size", 16, least=2) - self.idle_rows, LONGEST_DRAFT)

        self.join = Linear(p, "fc", width, len(self.taps) * width)
        self.context_norm, self.norm = Norm(p, "enc.output_norm", width, eps), Norm(p, "output_norm", width, eps)
        s = replace(target.settings, eps=eps)
        self.layers = [BlockLayer(p.of_layer(index), s) for index in range(keys.count("block_count"))]
        self.embed = Embedding(p, "token_embd", vocabulary, width) if p.has("token_embd.weight") else target.embed
        self.ids = _target_ids(p, vocabulary) if p.has("d2t") else None
        self.choices = self.ids.size if self.ids else vocabulary
        self.head = Linear(p, "output", self.choices, width) if self.ids or p.has("output.weight") else target.output

    def _idle_rows(self, keys: Keys) -> int:
        """At the start of a block, which give no draft."""
        return 1

    def rows_for(self, length: int) -> int:
        return self.idle_rows + length

    def follow(self, streams: Sequence[Tensor], batch: ops.Batch) -> None:
        context = self.context_norm(self.join(ops.concat(streams, axis=1)))
        for layer in self.layers:
            layer.attention.store(context, batch)

    def propose(self, rows: Pass) -> Proposal:
        tokens = self.in_target(rows.best(self.head(self.states(rows))))
        return Proposal(tokens.reshape(rows.batch.spans, -1)[:, self.idle_rows :])

    def states(self, rows: Pass) -> Tensor:
        x = self.embed(rows.tokens)
        for layer in self.layers:
            x = layer(x, rows)
        return self.norm(x)

    def in_target(self, choices: Tensor) -> Tensor:
        return ops.take(self.ids, choices, choices) if self.ids else choices


def _target_ids(p: Parameters, vocabulary: int) -> Tensor:
    """Of the rows of a head that is smaller than the target's."""
    stored = find_tensor(p.file, "d2t")
    if stored.type != "I64" or not 0 <= (ids := stored.blocks.view(np.int64)).min() <= ids.max() < vocabulary:
        raise unusable(p.file, "its tensor d2t does not hold the model's token ids")
    return p.constant("d2t", ids.reshape(-1).astype(I32))
