"""The inference engines: which version each one serves, and how a call reaches one. Private.

Every gateway runs a `Fleet`. The one that holds an advisory lock also runs the `Leader`, which has an
`EngineReconciler` for each engine and publishes in Postgres which versions each engine serves. Every gateway routes
its calls by that record, and writes back a `Lease` that lists the versions and engines it is using.

A new version goes through `leader` (when it goes live), `swaps.swap_order` (which engine is next), `reconciler` (one
engine's steps) and `swaps.weight_swap` (the requests that load it). A call goes through `fleet`, `dispatch`, `routing`
and `completions`, and `swaps.spans` follows it through swaps. `watchdog` finds an engine that hangs.
"""

from .completions import Chunk, Generation
from .fleet import Fleet
from .records import RouteNeed

__all__ = ["Chunk", "Fleet", "Generation", "RouteNeed"]
