"""Load balancing: shares out pieces of work of unequal cost, in the same way on every rank."""

import heapq
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def deal(items: Iterable[T], cost: Callable[[T], int], ranks: int) -> list[list[T]]:
    """Return each rank's items: the costliest that is left goes to the rank with the least work. Ties keep order."""
    by_rank: list[list[T]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for item in sorted(items, key=lambda item: -cost(item)):
        load, rank = loads[0]
        by_rank[rank].append(item)
        heapq.heapreplace(loads, (load + cost(item), rank))
    return by_rank
