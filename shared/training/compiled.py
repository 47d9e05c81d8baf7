"""torch.compile for the functions that run outside the compiled layers: those of the loss and of the experts."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

Backend = str | Callable[..., Any]
"""A backend of torch.compile, or its name."""


@cache
def maybe_compile(function: Callable[..., Any], backend: Backend | None) -> Callable[..., Any]:
    return torch.compile(function, backend=backend, dynamic=False) if backend else function


def mark_rows_dynamic(*tensors: Tensor) -> None:
    """Let one compiled graph serve any number of rows."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
