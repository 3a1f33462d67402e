"""gpt-oss: attention with sinks, a short window in every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace

from bitlane import ops
from bitlane.models.attention import WINDOW_KEY, AttentionSettings, SelfAttention, read_window
from bitlane.models.decoder import Decoder
from bitlane.models.experts import ExpertSettings, MixtureOfExperts
from bitlane.models.keys import Keys, find_tensor
from bitlane.models.layers import Block
from bitlane.models.parameters import Parameters
from bitlane.models.qwen3moe import Settings
from bitlane.models.rope import RopeSettings
from bitlane.models.settings import DecoderSettings
from bitlane.tensor import Tensor


def read_attention(keys: Keys) -> AttentionSettings:
    own = AttentionSettings.read_heads(keys)
    rope = RopeSettings.read(keys, own.size, whole_pairs=False)  # older files have no key for that
    keys.require("rope.freq_base_swa", rope.base)
    return replace(own, rope=rope, window=read_window(keys, period=2))


def read_settings(keys: Keys) -> Settings:
    decoder = DecoderSettings.read(keys, own=[WINDOW_KEY])
    find_tensor(keys.file, "output.weight")  # never tied
    return Settings(decoder, decoder.each_layer(keys, read_attention), decoder.each_layer(keys, ExpertSettings.read))


def activation(gate: Tensor, x: Tensor) -> Tensor:
    return ops.clamped_swiglu(gate, x, limit=7, steepness=1.702)


def layer(p: Parameters, s: Settings) -> Block:
    mixer = SelfAttention(p, s.decoder, s.attention[p.layer], normed=False, sinks=True)
    experts = MixtureOfExperts(p, s.decoder.width, s.experts[p.layer], activation)
    return Block(p, s.decoder, mixer, experts, second_norm="post_attention_norm")


def build(p: Parameters) -> Decoder:
    s = read_settings(p.keys)
    return Decoder(p, s.decoder, lambda p: layer(p, s))
