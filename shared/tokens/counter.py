"""Counting tokens with the tokenizer that a user named."""

from dataclasses import dataclass, field

from llm_foundry.shared.chats.control_tokens import find_control_tags, hide_control_tags
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.models.names import parse_hub_name
from llm_foundry.shared.models.text_encoder import get_text_encoder
from llm_foundry.shared.models.tokenizer import load_backend, load_tokenizer, serialize_backend
from llm_foundry.shared.utils.files import digest


@dataclass(frozen=True)
class TokenCounter:
    """Counts the tokens of records. Without a tokenizer, it does nothing."""

    backend: str | None = field(default=None, repr=False)
    identity: str = ""

    @classmethod
    def of(cls, name: str | None, download_only: bool = False) -> "TokenCounter":
        if not name or (download_only and not parse_hub_name(name)):
            return cls()
        backend = serialize_backend(tokenizer := load_tokenizer(name))
        return cls(hide_control_tags(backend, find_control_tags(tokenizer, backend)), digest(backend))

    def settings(self) -> dict[str, str]:
        return {"tokenizer": self.identity} if self.backend else {}

    def count(self, text: str) -> int:
        return len(load_backend(self.backend).encode(text, add_special_tokens=False))

    def note(self, record: Record) -> dict[str, int]:
        """Put a record's `token_count` into its metadata, and return what it adds to a stage's counts.

        It is for an executor's unit of work, which can be done again if the fast encoder errs.
        """
        if not self.backend:
            return {}
        record.metadata["token_count"] = len(get_text_encoder(self.backend).encode([record.plain_text()])[0])
        return {"tokens": record.metadata["token_count"]}
