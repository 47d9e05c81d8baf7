"""The interface of a constraint, and the draft of a solution that it shapes."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar, Literal, Self, dataclass_transform

from llm_foundry.alignment.gym.languages import GymLanguage
from llm_foundry.alignment.gym.making.drawing import require

Relation = Literal["less than", "at least"]


class DrawOrder(IntEnum):
    """The order in which constraints are drawn, as their solution grows."""

    LANGUAGE = 0
    WORDING = 1
    LAYOUT = 2
    POSTSCRIPT = 3
    FRAME = 4
    WRAPPING = 5
    CASE = 6
    MEASURE = 7


@dataclass
class SolutionDraft:
    """A reference solution, which each drawn constraint edits or measures."""

    rng: random.Random
    language: GymLanguage
    topic: str
    request: str
    length: int
    """In sentences."""
    _sentences: list[str] = field(default_factory=list)
    _text: str | None = None

    def get_sentences(self) -> list[str]:
        if not self._sentences:
            for pool in (self.language[f"topics.{self.topic}.sentences"], self.language["prose.general"]):
                self._sentences += self.rng.sample(pool, len(pool))
            del self._sentences[self.length :]
        return self._sentences

    def split_parts(self, limit: int) -> list[str]:
        """Deal the sentences into two or more runs."""
        sentences = self.get_sentences()
        count = self.rng.randint(2, min(limit, len(sentences)))
        edges = [len(sentences) * part // count for part in range(count + 1)]
        return [" ".join(sentences[edges[part] : edges[part + 1]]) for part in range(count)]

    @property
    def text(self) -> str:
        return " ".join(self.get_sentences()) if self._text is None else self._text

    def write(self, text: str) -> None:
        self._text = text

    def draw_keywords(self, wanted: Callable[[str], object], limit: int) -> list[str]:
        found = [word for word in self.language[f"topics.{self.topic}.keywords"] if wanted(word)]
        require(found)
        return self.rng.sample(found, self.rng.randint(1, min(limit, len(found))))

    def draw_bound(self, count: int, slack: int, step: int = 1) -> tuple[Relation, int]:
        """Return a bound that the solution's count meets, and that is near enough to it to bind."""
        margin = self.rng.randint(0, slack)
        if self.rng.random() < 0.5 and (least := (count - margin) // step * step) >= 2:
            return "at least", least
        return "less than", max((count + margin) // step * step + step, 2)


@dataclass_transform()
class Constraint(ABC):
    """One verifiable instruction. Each subclass is a dataclass, whose fields are IFEval's arguments."""

    name: ClassVar[str]
    order: ClassVar[DrawOrder] = DrawOrder.MEASURE
    uses: ClassVar[tuple[str, ...]] = ()
    """The parts of a reply that it controls. Two constraints with a part in common are never combined."""
    needs_case: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if value in ("", []) or (isinstance(value, list) and "" in value):
                raise ValueError(f"{self.name} has an empty '{key}'")

    @classmethod
    def draw(cls, draft: SolutionDraft) -> Self:
        """Choose the arguments, and make the draft meet them."""
        return cls()

    @abstractmethod
    def is_met(self, text: str, language: GymLanguage, soft: bool) -> bool: ...

    def describe(self, language: GymLanguage) -> str:
        slots: dict[str, Any] = dict(vars(self))
        path = f"constraints.{self.name.partition(':')[2]}"
        for key, value in vars(self).items():
            if key.endswith("relation"):
                path += "." + value.replace(" ", "_")
            elif isinstance(value, list):
                slots[key] = [language.say("writing.quoted", text=word) for word in value]
        return language.say(path, **slots)


def meets(count: int, relation: Relation, bound: int, slack: float = 0) -> bool:
    return count < bound + slack if relation == "less than" else count >= bound - slack
