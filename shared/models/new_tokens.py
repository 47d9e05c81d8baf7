"""The ids of a model's new tokens, whose rows it has yet to learn. They are in new_tokens.json, beside its weights."""

from collections.abc import Sequence
from pathlib import Path

from llm_foundry.shared.stages.versions import read_versioned
from llm_foundry.shared.utils.files import write_json

FORMAT_VERSION = 1
NEW_TOKENS = "new_tokens.json"


def write_new_tokens(folder: Path, ids: Sequence[int]) -> None:
    write_json(folder / NEW_TOKENS, {"format_version": FORMAT_VERSION, "ids": sorted(set(map(int, ids)))})


def read_new_tokens(folder: Path) -> list[int]:
    """Return the ids in rising order, or none if the model has no such file."""
    path = folder / NEW_TOKENS
    return sorted(set(read_versioned(path, FORMAT_VERSION)["ids"])) if path.is_file() else []
