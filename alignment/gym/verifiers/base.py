"""What every verifier is: a dataclass, whose fields are the row's `verifier` column."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from llm_foundry.alignment.gym.languages import Language
from llm_foundry.alignment.gym.parsing.replies import Reply
from llm_foundry.shared.utils.config import build


class Verifier(ABC):
    short_answer: ClassVar[bool] = True
    """Whether the prompt asks for one answer, alone or on a marked line."""

    @classmethod
    def parse(cls, arguments: dict[str, Any]) -> Self:
        """Raises `UserError` or `ValueError`."""
        return build(cls, arguments, "verifier")

    def arguments(self) -> dict[str, Any]:
        return dict(dataclasses.asdict(self))  # type: ignore[call-overload]

    @abstractmethod
    def checks(self, reply: Reply) -> dict[str, bool]:
        """Return each check's result. Raises `NoAttempt`."""

    def chance(self) -> float:
        """Return how often a guess is right, as far as the options of this row tell."""
        return 0.0

    def written(self, language: Language) -> str:
        """Return the right answer, for the tasks that write no solution of their own."""
        raise NotImplementedError
