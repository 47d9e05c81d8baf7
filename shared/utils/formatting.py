"""Formatting numbers, lists and tables for terminals and Markdown."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

# Not all that str.isprintable() refuses: Persian and the Indic scripts need their joiners.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


class Markdown(str):
    """Markup that `escape_markdown` leaves as it is. Escape any user's text before putting it inside."""


def format_number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def format_list(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def shorten_paths(given: Sequence[str | Path]) -> list[str]:
    """Name each path by as few of its last parts as tell all of them apart."""
    paths = [Path(path).absolute().parts for path in given]
    for depth in range(1, max(map(len, paths))):
        if len(set(names := [Path(*parts[-depth:]).as_posix() for parts in paths])) == len(paths):
            return names
    return [f"{parts[-1]}-{number}" for number, parts in enumerate(paths, 1)]


def strip_controls(text: str) -> str:
    """Return a text on one line, without the control characters that a terminal would obey."""
    return _CONTROLS.sub(" ", text)


def format_table(rows: Sequence[Sequence[Any]]) -> str:
    """Align rows for a terminal. The first may be a header, and a column with numbers is set flush right."""
    columns = []
    for values in zip(*rows, strict=True):
        cells = ["-" if value is None else format_number(value) for value in values]
        pad = str.rjust if any(isinstance(value, int | float) for value in values) else str.ljust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def escape_markdown(value: object) -> Markdown:
    """Return a value as one line of text that is not read as Markdown, HTML, a formula or a link."""
    if isinstance(value, Markdown):
        return value
    return Markdown(" ".join(_MARKDOWN_SYNTAX.sub(r"\\\g<0>", str(value)).split()))


def format_markdown_table(header: Iterable[object], rows: Iterable[Iterable[object]], pad: bool = False) -> str:
    """Return a table with every cell escaped. `pad` aligns its columns, for one that is also printed."""
    lines: list[list[str]] = [list(map(escape_markdown, row)) for row in (header, *rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    widths = [max(map(len, column)) if pad else 0 for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def format_magnitude(value: float, _position: object = None) -> str:
    """Return such as 1.5B. It serves as a tick formatter of matplotlib."""
    units = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
    size, letter = next((unit for unit in units if value >= unit[0]), (1, ""))
    return f"{value / size:g}{letter}"
