"""Write on a topic under one to four constraints in the style of IFEval.

Each constraint is one check. The reply must have 10 words of its own, be in the right language, and mention its topic
more often than any other of the gym's. It must neither copy the prompt nor repeat itself.
"""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from llm_foundry.alignment.gym.constraints import CONSTRAINTS, parse_constraint
from llm_foundry.alignment.gym.constraints.base import Constraint, SolutionDraft
from llm_foundry.alignment.gym.constraints.framing import RepeatRequest
from llm_foundry.alignment.gym.constraints.layout import FixedAnswer
from llm_foundry.alignment.gym.languages import GymLanguage, load_language
from llm_foundry.alignment.gym.making.drawing import Draw, Problem, Redraw, require
from llm_foundry.alignment.gym.parsing.prose import require_prose
from llm_foundry.alignment.gym.parsing.replies import GymReply
from llm_foundry.alignment.gym.verifiers.base import Verifier
from llm_foundry.shared.answers.replies import NoAttempt
from llm_foundry.shared.answers.text import fold, split_words
from llm_foundry.shared.utils.config import check_keys, convert

MIN_WORDS = 10


@dataclass(frozen=True)
class Instructions(Verifier):
    """Verifier with one check for each constraint, once the reply is prose on the topic."""

    short_answer: ClassVar[bool] = False
    constraints: list[Constraint]
    topic: list[str]
    """How some word of a real attempt begins. An empty list asks for nothing."""
    written_in: str | None = None
    """If not the row's language."""

    @classmethod
    def parse(cls, arguments: dict[str, Any]) -> Self:
        check_keys(arguments, ["constraints", "topic", "written_in"], "verifier")
        if not isinstance(listed := arguments.get("constraints"), list) or not listed:
            raise ValueError("it has no constraints")
        written_in = convert(arguments.get("written_in"), str | None, "written_in")
        topic = convert(arguments.get("topic", []), list[str], "topic")
        return cls(list(map(parse_constraint, listed)), topic, written_in and load_language(written_in).code)

    def to_dict(self) -> dict[str, Any]:
        constraints = [{"name": each.name, **vars(each)} for each in self.constraints]
        return {"constraints": constraints, "topic": self.topic, "written_in": self.written_in}

    def get_chance(self) -> float:
        """Return a half for a fixed answer, whose question has yes for half and never maybe."""
        return 0.5 * all(isinstance(each, FixedAnswer) and each.right is not None for each in self.constraints)

    def check(self, reply: GymReply) -> dict[str, bool]:
        language = load_language(self.written_in) if self.written_in else reply.language
        if not all(isinstance(each, FixedAnswer) for each in self.constraints):
            self._require_attempt(reply, language)
        checks: dict[str, bool] = {}
        for each in self.constraints:
            name = each.name + "'" * sum(earlier.startswith(each.name) for earlier in checks)
            checks[name] = each.is_met(reply.text, language, reply.soft)
        return checks

    def _require_attempt(self, reply: GymReply, language: GymLanguage) -> None:
        own = fold(reply.text).replace(fold(reply.prompt), "")
        for each in self.constraints:
            if isinstance(each, RepeatRequest):
                own = own.replace(fold(each.prompt_to_repeat), "")
        require_prose(own.replace("\\n", " "), reply.prompt, language, MIN_WORDS)
        # More than about any other, or one text that names every topic would answer every request.
        others = [topic["stems"] for topic in language["topics"].values() if not {*topic["stems"]} & {*self.topic}]
        common = set(map(fold, language["words.common"]))  # "been" is no bee
        found = [word for word in split_words(own) if word not in common]
        off_topic = max((_count_mentions(each, found) for each in others), default=0)
        if self.topic and _count_mentions(self.topic, found) <= off_topic:
            raise NoAttempt("it is not about the topic")


def _count_mentions(stems: list[str], found: list[str]) -> int:
    beginnings = tuple(map(fold, stems))
    return sum(word.startswith(beginnings) for word in found)


VERIFIER = Instructions


def generate(draw: Draw) -> Problem:
    language, rng = draw.language, draw.rng
    kinds = _draw_compatible_kinds(draw, draw.level(1, 2, 3, 3, 4))
    topic = rng.choice(list(language["topics"]))
    template = rng.choice(language["tasks.instructions.requests"])
    request = language.fill(template, {"topic": language[f"topics.{topic}.about"]})
    length = rng.randint(*draw.level((3, 5), (3, 6), (4, 7), (6, 10), (7, 11)))
    draft = SolutionDraft(rng, language, topic, request, length)
    # First come the constraints that shape the solution. The rest take their numbers from the finished text.
    constraints = [kind.draw(draft) for kind in sorted(kinds, key=lambda kind: kind.order)]
    rng.shuffle(constraints)
    constraints.sort(key=lambda each: isinstance(each, RepeatRequest))
    other = draft.language.code if draft.language is not language else None
    verifier = Instructions(constraints, draft.language[f"topics.{topic}.stems"], other)
    rules = " ".join(each.describe(language) for each in constraints)
    try:
        require(all(verifier.check(GymReply(draft.text, f"{draft.request} {rules}", language)).values()))
    except NoAttempt:
        raise Redraw from None
    return Problem(verifier, {"request": draft.request, "rules": rules}, solution=draft.text)


def _draw_compatible_kinds(draw: Draw, count: int) -> list[type[Constraint]]:
    usable = [kind for kind in CONSTRAINTS.values() if draw.language["writing.has_case"] or not kind.needs_case]
    kinds = draw.rng.sample(usable, count)
    require(count == 1 or FixedAnswer not in kinds)
    require(not any({*one.uses} & {*other.uses} for one, other in itertools.combinations(kinds, 2)))
    return kinds
