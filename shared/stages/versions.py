"""Format versions of stored files. A release refuses a file of a later format than it knows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import read_json

FORMAT_VERSION = 1


def check_version(stored: Mapping[str, Any], known: int, origin: object) -> None:
    if (found := stored.get("format_version")) not in range(1, known + 1):
        raise UserError(
            f"{origin} has format version {found}, and this release reads version {known}. Update LLM Foundry."
        )


def read_versioned(path: Path, known: int) -> dict[str, Any]:
    """Read one of our JSON files, and refuse it if its format is not the known one."""
    check_version(stored := read_json(path), known, path)
    return dict(stored)
