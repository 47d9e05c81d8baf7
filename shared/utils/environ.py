"""Environment variables that hold for a block of code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def set_environ(**values: str) -> Iterator[None]:
    """Set environment variables, and restore the whole environment at the end of the block."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
