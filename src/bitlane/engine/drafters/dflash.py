"""DFlash: Qwen3 layers that fill in a whole block of masks at once, attending to the target's states."""

from collections.abc import Sequence

import numpy as np

from bitlane import ops
from bitlane.engine.drafters.base import LONGEST_DRAFT, Network, Pass, Proposal
from bitlane.models.decoder import Decoder
from bitlane.models.keys import Keys, find_tensor, unsupported, unusable
from bitlane.models.layers import FeedForward, Linear, Norm
from bitlane.models.parameters import Parameters
from bitlane.models.rope import RopeSettings
from bitlane.models.settings import NEUTRAL_SETTINGS, hidden_width
from bitlane.ops.attention import NO_WINDOW
from bitlane.tensor import I32, Tensor


class BlockLayer:
    """Its cache holds keys and values of the target's states, and past them those of the block."""

    def __init__(self, p: Parameters, width: int, eps: float) -> None:
        keys = p.keys.of_layer(p.layer)
        heads = keys.count("attention.head_count")
        key_heads = keys.count("attention.head_count_kv", heads)
        if heads % key_heads:
            raise unusable(p.file, f"its {heads} attention heads are no multiple of its {key_heads} key heads")
        self.size = size = keys.count("attention.key_length", width // heads)
        self.window, self.is_causal = _window(keys), bool(keys.count("attention.causal", False, least=0))
        rope = RopeSettings.read(keys, size)
        self.frequencies, self.magnitude = p.constant(f"{p.prefix}frequencies", rope.frequencies(p)), rope.magnitude

        self.attention_norm, self.feed_forward_norm = Norm(p, "attn_norm", width, eps), Norm(p, "ffn_norm", width, eps)
        self.q, self.q_norm = Linear(p, "attn_q", heads * size, width), Norm(p, "attn_q_norm", size, eps)
        self.k, self.k_norm = Linear(p, "attn_k", key_heads * size, width), Norm(p, "attn_k_norm", size, eps)
        self.v, self.out = Linear(p, "attn_v", key_heads * size, width), Linear(p, "attn_output", width, heads * size)
        self.keys, self.values = p.cache("keys", key_heads, size), p.cache("values", key_heads, size)
        self.feed_forward = FeedForward(p, width, hidden_width(keys))

    def store(self, x: Tensor, batch: ops.Batch) -> None:
        k, v = self._heads(self.k(x)), self._heads(self.v(x))
        ops.store_cache(self.keys, self._rotated(self.k_norm(k), batch), batch)
        ops.store_cache(self.values, v, batch)

    def __call__(self, x: Tensor, rows: Pass) -> Tensor:
        q = self._heads(self.q(normed := self.attention_norm(x)))
        self.store(normed, rows.batch)
        q, sight = self._rotated(self.q_norm(q), rows.batch), rows.batch if self.is_causal else rows.whole
        mixed = ops.attention(q, self.keys, self.values, sight, window=self.window)
        x = ops.add(x, self.out(mixed.reshape(rows.batch.rows, -1)))
        return ops.add(x, self.feed_forward(self.feed_forward_norm(x)))

    def _heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1, self.size)

    def _rotated(self, x: Tensor, batch: ops.Batch) -> Tensor:
        return ops.rope(x, self.frequencies, batch, adjacent=False, magnitude=self.magnitude)


def _window(keys: Keys) -> int:
    window = keys.count("attention.sliding_window", 0, least=0)
    return window if window and keys.count("attention.sliding_window_pattern", True, least=0) else NO_WINDOW


class DFlash(Network):
    NAME = "DFlash"
    is_block = True

    def __init__(self, p: Parameters, target: Decoder) -> None:
        keys, width, vocabulary = p.keys, target.settings.width, target.vocabulary
        for key, neutral in NEUTRAL_SETTINGS.items():
            if key != "attention.causal":
                keys.require(key, *neutral)
        for name, design in (("selector_hidden", "DFlash2"), ("joint_proj", "a recurrent head")):
            if any(name in stored for stored in p.file.stored):
                raise unsupported(p.file, design)
        self.target, self.taps, eps = target, keys.value("target_layers"), keys.real("attention.layer_norm_rms_epsilon")
        self.filler = p.file.metadata.get("tokenizer.ggml.mask_token_id", -1)
        if not (isinstance(self.filler, int) and 0 <= self.filler < vocabulary):
            raise unusable(p.file, "it names no mask token")
        self.idle_rows = self._idle_rows(keys)
        self.longest = self.usual = min(keys.count("block_size", 16, least=2) - self.idle_rows, LONGEST_DRAFT)

        self.join = Linear(p, "fc", width, len(self.taps) * width)
        self.context_norm, self.norm = Norm(p, "enc.output_norm", width, eps), Norm(p, "output_norm", width, eps)
        self.layers = [BlockLayer(p.of_layer(index), width, eps) for index in range(keys.count("block_count"))]
        self.table = p.matrix("token_embd.weight", vocabulary, width) if p.has("token_embd.weight") else None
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
            layer.store(context, batch)

    def propose(self, rows: Pass) -> Proposal:
        tokens = self.in_target(rows.best(self.head(self.states(rows))))
        return Proposal(tokens.reshape(rows.batch.spans, -1)[:, self.idle_rows :])

    def states(self, rows: Pass) -> Tensor:
        x = ops.get_rows(self.table, rows.tokens) if self.table else self.target.embed(rows.tokens)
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
