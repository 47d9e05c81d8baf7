"""Tables for a terminal or a job's log."""

from collections.abc import Sequence
from typing import Any

from llm_foundry.shared.wording import number


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    """Lay out rows, the first of which may be a header. A column with numbers is set flush right."""
    columns = []
    for values in zip(*rows, strict=True):
        cells = ["-" if value is None else number(value) for value in values]
        pad = str.rjust if any(isinstance(value, int | float) for value in values) else str.ljust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
