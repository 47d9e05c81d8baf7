"""A pretrained model's stop tokens and sampling settings, which its config.json lacks, on their way to the export."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from llm_foundry.distributed.modeling.special_ids import is_foreign, role_of
from llm_foundry.shared.utils.files import read_json, write_json


@dataclass(frozen=True)
class GenerationSettings:
    """Plain data, since transformers refuses to save some settings that it loads."""

    values: dict[str, Any]

    @classmethod
    def of(cls, name_or_path: str | Path, tokenizer: Any | None = None) -> "GenerationSettings | None":
        quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        path = cached_file(str(name_or_path), GENERATION_CONFIG_NAME, **quietly)
        if not path:
            return None
        values = read_json(Path(path))
        for key, value in values.items():
            if tokenizer is not None and (role := role_of(key)) and is_foreign(value, tokenizer):
                values[key] = getattr(tokenizer, f"{role}_token_id", None)
        return cls(values)

    def save_pretrained(self, folder: Path) -> None:
        write_json(folder / GENERATION_CONFIG_NAME, self.values)
