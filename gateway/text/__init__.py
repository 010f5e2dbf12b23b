"""Messages to token ids through the model's own chat template, and sampled ids back to a message. Private."""

from .codec import Codec
from .replies import ReplyParser
from .vocabulary import too_long

__all__ = ["Codec", "ReplyParser", "too_long"]
