"""A pretrained model's generation_config.json, whose stop tokens and sampling settings go on to the export."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils import GENERATION_CONFIG_NAME

from llm_foundry.distributed.modeling.special_ids import get_token_role, is_foreign
from llm_foundry.distributed.modeling.weights import find_optional_file
from llm_foundry.shared.utils.files import read_json, write_json


@dataclass(frozen=True)
class GenerationSettings:
    """The values of generation_config.json. Plain data, since transformers refuses to save some that it loads."""

    values: dict[str, Any]

    @classmethod
    def from_pretrained(cls, name_or_path: str | Path, tokenizer: Any | None = None) -> "GenerationSettings | None":
        if not (path := find_optional_file(name_or_path, GENERATION_CONFIG_NAME)):
            return None
        values = read_json(path)
        for key, value in values.items():
            if tokenizer is not None and (role := get_token_role(key)) and is_foreign(value, tokenizer):
                values[key] = getattr(tokenizer, f"{role}_token_id", None)
        return cls(values)

    def save_pretrained(self, folder: Path) -> None:
        write_json(folder / GENERATION_CONFIG_NAME, self.values)
