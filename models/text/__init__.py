"""From a pair to token ids."""

from rewardserve.models.text.encoder import Encoded, TextEncoder, make_encoder

__all__ = ["Encoded", "TextEncoder", "make_encoder"]
