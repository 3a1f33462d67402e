"""BlackMamba (Anthony et al., 2024): layers of Mamba, and layers that send each token to one expert."""

from bitlane import ops
from bitlane.models.decoder import Decoder
from bitlane.models.experts import ExpertSettings, MixtureOfExperts
from bitlane.models.keys import Keys
from bitlane.models.layers import Branch, LayerNorm
from bitlane.models.mamba import Mamba, MambaSettings
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings


def read_branch(keys: Keys) -> MambaSettings | ExpertSettings:
    has_experts = keys.count("feed_forward_length", least=0)
    return ExpertSettings.read_sigmoids(keys, normalized=False) if has_experts else MambaSettings.read(keys)


def layer(p: Parameters, s: DecoderSettings, own: MambaSettings | ExpertSettings) -> Branch:
    if isinstance(own, MambaSettings):
        return Branch(p, s, Mamba(p, s.width, own))
    experts = MixtureOfExperts(p, s.width, own, ops.gelu_mul)
    return Branch(p, s, lambda x, _: experts(x))


def build(p: Parameters) -> Decoder:
    p.keys.require("hidden_activation", "gelu")
    s = DecoderSettings.read(p.keys, own=["hidden_activation"])
    branches, eps = s.each_layer(p.keys, read_branch), p.keys.real("attention.layer_norm_epsilon", s.eps)
    return Decoder(
        p, s, lambda p: layer(p, s, branches[p.layer]), final_norm=lambda p: LayerNorm(p, "output_norm", s.width, eps)
    )
