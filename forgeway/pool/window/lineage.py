"""The order of an episode's calls. Pure."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def in_lineage_order(calls: Iterable[T], links: Callable[[T], tuple[str, str | None]]) -> list[T]:
    """The calls in the given order, except that each comes after its base. `links` gives a call's id and its base's.

    Their times alone do not ensure that, since the database's clock may have stepped back between two calls.
    """
    unplaced = {links(call)[0]: call for call in calls}
    ordered: list[T] = []
    for call_id in list(unplaced):
        chain = []
        next_id: str | None = call_id
        while next_id is not None and next_id in unplaced:
            chain.append(unplaced.pop(next_id))
            next_id = links(chain[-1])[1]
        ordered += reversed(chain)
    return ordered
