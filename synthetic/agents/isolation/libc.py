"""Calls into Linux's C library for which Python has no function."""

import ctypes
import os
import sys
from typing import Any

_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def call(function: str, *arguments: Any) -> int:
    """Call a function by its name. Raises `OSError` if it returns -1."""
    if _LIBC is None:
        raise OSError("it needs Linux")
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := int(getattr(_LIBC, function)(*words))) == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def prctl(option: int, value: int, pointer: Any = 0) -> None:
    call("prctl", option, value, pointer, 0, 0)
