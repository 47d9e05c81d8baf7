"""The interface of a verifier."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from llm_foundry.alignment.gym.languages import GymLanguage
from llm_foundry.alignment.gym.parsing.replies import GymReply
from llm_foundry.shared.utils.config import build


class Verifier(ABC):
    """Checks replies to one problem. It is a dataclass, whose fields are the row's `verifier` column."""

    short_answer: ClassVar[bool] = True
    """Whether the prompt asks for one answer, alone or on a marked line."""

    @classmethod
    def parse(cls, arguments: dict[str, Any]) -> Self:
        """Build one from the row's column. Raises `UserError` or `ValueError`."""
        return build(cls, arguments, "verifier")

    def to_dict(self) -> dict[str, Any]:
        return dict(dataclasses.asdict(self))  # type: ignore[call-overload]

    @abstractmethod
    def check(self, reply: GymReply) -> dict[str, bool]:
        """Return each check's result. Raises `NoAttempt`."""

    def get_chance(self) -> float:
        """Return how often a guess is right, as far as the options of this row tell."""
        return 0.0

    def format_answer(self, language: GymLanguage) -> str:
        """Return the right answer as a reply gives it, for the tasks that write no solution of their own."""
        return str(vars(self)["answer"])
