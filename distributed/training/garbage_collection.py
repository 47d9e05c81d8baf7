"""Python's full garbage collections, at the same steps on all ranks.

One takes about 0.4 s, and comes by itself every few dozen passes of a deep model. All ranks wait for the one that
collects, so hundreds of ranks that each chose their own time would wait in nearly every step.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_INTERVAL_STEPS = 500
_NEVER = 2**30


@contextmanager
def collect_in_step(ranks: int) -> Iterator[Callable[[int, bool], None]]:
    """Yield what to call after each step, with its number and whether it saves. Young garbage goes as usual."""

    def collect(step: int, saves: bool) -> None:
        if ranks > 1 and (saves or step % _INTERVAL_STEPS == 0):  # the last save may have left copies of the weights
            gc.collect()

    usual = gc.get_threshold()
    if ranks > 1:
        gc.set_threshold(*usual[:2], _NEVER)
    try:
        yield collect
    finally:
        gc.set_threshold(*usual)
