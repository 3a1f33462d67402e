"""LFM2 with a mixture of experts in all but its first layers."""

from bitlane.models import lfm2
from bitlane.models.decoder import Decoder
from bitlane.models.experts import ExpertSettings
from bitlane.models.keys import Keys
from bitlane.models.parameters import Parameters
from bitlane.models.settings import hidden_width


def read_feed_forward(keys: Keys) -> int | ExpertSettings:
    is_dense = (keys.layer or 0) < keys.count("leading_dense_block_count", 0, least=0)
    return hidden_width(keys) if is_dense else ExpertSettings.read_sigmoids(keys, normalized=True)


def build(p: Parameters) -> Decoder:
    return lfm2.decoder(p, lfm2.Settings.read(p.keys, read_feed_forward))
