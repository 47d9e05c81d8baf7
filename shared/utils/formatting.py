"""Numbers, lists and foreign text, as people read them."""

import re
from collections.abc import Sequence
from typing import Any

# Not all that str.isprintable() refuses: Persian and the Indic scripts need their joiners.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def printable(text: str) -> str:
    """Return a text on one line, without the control characters that a terminal would obey."""
    return _CONTROLS.sub(" ", text)


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    """Lay out rows, the first of which may be a header. A column with numbers is set flush right."""
    columns = []
    for values in zip(*rows, strict=True):
        cells = ["-" if value is None else number(value) for value in values]
        pad = str.rjust if any(isinstance(value, int | float) for value in values) else str.ljust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
