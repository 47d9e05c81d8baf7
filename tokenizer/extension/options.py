"""The settings of extend.py."""

from dataclasses import dataclass
from typing import ClassVar

from llm_foundry.shared.utils.errors import UserError


@dataclass(frozen=True)
class ExtensionOptions:
    """Which tokenizer to extend, and by how much."""

    ALWAYS_RECORDED: ClassVar = ["min_frequency", "sample_size", "seed"]

    tokenizer: str
    add: int
    replay: list[str] | None = None
    prune: int = 0
    repair_split: str = "auto"
    min_frequency: int = 5
    sample_size: int = 256
    """In MiB."""
    seed: int = 0

    def __post_init__(self) -> None:
        if self.prune and not self.replay:
            raise UserError("--prune needs --replay: text in the old languages, which shows the tokens that they use.")
        if self.prune > self.add:
            raise UserError(f"--prune can be at most --add, {self.add:,}, since new tokens take the removed ones' ids.")
