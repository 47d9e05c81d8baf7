"""Batches and passages of a bounded size."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batch_by_size(
    items: Iterable[T], measure: Callable[[T], int], size: int, count: float = math.inf
) -> Iterator[list[T]]:
    """Yield lists that each end with the item that brings them to `size`, or to `count` items."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + measure(item)) >= size or len(batch) == count:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def split_passages(text: str, longest: int = 2000) -> Iterator[str]:
    """Cut a text into short ones, before a space where there is one."""
    start = 0
    while len(text) - start > longest:
        end = text.rfind(" ", start + longest // 2, start + longest)
        yield text[start : (start := end if end > 0 else start + longest)]
    yield text[start:]
