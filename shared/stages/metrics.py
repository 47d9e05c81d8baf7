"""`metrics.jsonl`: one flushed line per logged step, and each step once, however often the run restarts."""

import json
import shutil
from collections.abc import Iterator
from math import isfinite
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"


def restore_metrics(path: Path, saved: Path | None) -> None:
    """Go back to a checkpoint's copy, which drops the lines that a killed run wrote after its last save."""
    if saved:
        shutil.copyfile(saved / METRICS, path)
    else:
        path.write_bytes(b"")


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def append_metrics(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    # NaN is not JSON.
    line = values | {key: None for key, value in values.items() if isinstance(value, float) and not isfinite(value)}
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")
    return line
