"""Tables for a terminal or a job's log."""

from collections.abc import Sequence
from typing import Any


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    """Lay out rows, the first of which may be a header. A column with numbers is set flush right."""
    columns = []
    for values in zip(*rows, strict=True):
        cells = list(map(_cell, values))
        pad = str.rjust if any(isinstance(value, int | float) for value in values) else str.ljust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
