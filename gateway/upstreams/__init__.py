"""Upstream models: calls that are forwarded to another provider, and recorded beside the policy's. Private.

docs/guides/upstreams.md says what users can rely on.
"""

from .forwarding import Incoming
from .provider import read_keys
from .serve import UpstreamServer

__all__ = ["Incoming", "UpstreamServer", "read_keys"]
