"""The engine fleet: which version is served, by which engine, and the tokens that come back. Private.

Every gateway runs a `Fleet`. The one that holds an advisory lock also runs the `Leader`, with a `Steward` for each
engine, and writes into Postgres what each engine may be asked for. Every gateway routes by that record, and writes
back, as its lease, what it is using.
"""

from .fleet import Fleet
from .lease import Lease
from .wire import Chunk, Generation

__all__ = ["Chunk", "Fleet", "Generation", "Lease"]
