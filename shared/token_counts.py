"""Counting tokens with the tokenizer that a user named."""

from dataclasses import dataclass, field

from llm_foundry.shared.files import digest
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.model_names import on_hub
from llm_foundry.shared.tokenizer_files import load_backend, load_tokenizer, plain_backend


@dataclass(frozen=True)
class TokenCounter:
    """Without a tokenizer, it does nothing."""

    backend: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, name: str | None, download_only: bool = False) -> "TokenCounter":
        needed = name and (on_hub(name) or not download_only)
        return cls(plain_backend(load_tokenizer(name)) if name and needed else None)

    def settings(self) -> dict[str, str]:
        return {"tokenizer": digest(self.backend)} if self.backend else {}

    def count(self, text: str) -> int:
        return len(load_backend(self.backend).encode(text, add_special_tokens=False))

    def note(self, record: Record) -> dict[str, int]:
        """Put a record's `token_count` into its metadata, and return what it adds to a stage's counts."""
        if not self.backend:
            return {}
        record.metadata["token_count"] = self.count(record.plain_text())
        return {"tokens": record.metadata["token_count"]}
