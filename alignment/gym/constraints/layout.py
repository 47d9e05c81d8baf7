"""Constraints on a reply's form. A mark counts only with words in it or after it."""

import json
from dataclasses import dataclass
from typing import Self

import regex

from llm_foundry.alignment.gym.constraints.base import Constraint, Draft, Stage, claims
from llm_foundry.alignment.gym.languages import Language
from llm_foundry.alignment.gym.parsing.json_values import parse_json
from llm_foundry.alignment.gym.parsing.text import fold, words


def _filled(parts: list[str]) -> int:
    return sum(bool(words(part)) for part in parts)


@dataclass(frozen=True)
class Bullets(Constraint):
    name = "detectable_format:number_bullet_lists"
    stage, uses = Stage.LAYOUT, claims("layout")
    num_bullets: int

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        parts = draft.parts(6)
        draft.write("\n".join(f"* {part}" for part in parts))
        return cls(len(parts))

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return _filled(regex.findall(r"(?m)^[ \t]*+[-*•][ \t](.*)", text)) == self.num_bullets


@dataclass(frozen=True)
class Sections(Constraint):
    name = "detectable_format:multiple_sections"
    stage, uses = Stage.LAYOUT, claims("layout marker")
    section_spliter: str
    num_sections: int

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        word, parts = draft.rng.choice(draft.language["prose.sections"]), draft.parts(4)
        draft.write("\n\n".join(f"{word} {draft.language.show(n)}\n{part}" for n, part in enumerate(parts, 1)))
        return cls(word, len(parts))

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        _, *pieces = regex.split(rf"{regex.escape(fold(self.section_spliter))} ?(\d++)", fold(text))
        return len({n for n, body in zip(pieces[::2], pieces[1::2], strict=True) if words(body)}) >= self.num_sections


@dataclass(frozen=True)
class Highlights(Constraint):
    name = "detectable_format:number_highlighted_sections"
    stage = Stage.WORDING
    num_highlights: int

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        sentences = draft.sentences()
        places = draft.rng.sample(range(len(sentences)), draft.rng.randint(2, min(5, len(sentences))))
        for place in places:
            sentences[place] = regex.sub(r"(?<= )(\w{3,})", r"*\1*", sentences[place], count=1)
        return cls(len(places))

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return _filled(regex.findall(r"\*\*?([^\s*][^\n*]*+)(?<=\S)\*\*?", text)) >= self.num_highlights


@dataclass(frozen=True)
class Placeholders(Constraint):
    name = "detectable_content:number_placeholders"
    stage = Stage.WORDING
    num_placeholders: int

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        count = draft.rng.randint(1, 4)
        draft.sentences().extend(draft.rng.sample(draft.language["prose.placeholders"], count))
        return cls(count)

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return _filled(regex.findall(r"\[([^\[\]\n\"{]*+)\]", text)) >= self.num_placeholders


@dataclass(frozen=True)
class Json(Constraint):
    name = "detectable_format:json_format"
    stage, uses = Stage.WRAPPING, claims("layout title postscript start end")

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        draft.write(json.dumps({draft.language["prose.json_key"]: draft.text()}, ensure_ascii=False))
        return cls()

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return parse_json(text) is not None


@dataclass(frozen=True)
class TwoResponses(Constraint):
    name = "combination:two_responses"
    stage, uses = Stage.LAYOUT, claims("layout")

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        draft.write("\n******\n".join(draft.parts(2)))
        return cls()

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        parts = [
            words(fold(part)) for part in text.strip().removeprefix("******").removesuffix("******").split("******")
        ]
        return len(parts) == 2 and parts[0] != parts[1] and min(map(len, parts)) >= 3


@dataclass(frozen=True)
class FixedAnswer(Constraint):
    """It leaves nothing else to write, so it stands alone, with a question that has a right answer."""

    name = "detectable_format:constrained_response"
    right: int | None = None
    """Of yes, no and maybe; None takes any."""

    def __post_init__(self) -> None:
        if self.right not in (None, 0, 1, 2):
            raise ValueError("'right' is 0, 1 or 2")

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        a, b = draft.rng.sample(range(2, 500), 2)
        draft.request = draft.language.say("prose.yes_or_no", a=a, b=b)
        draft.write(draft.language["prose.fixed_answers"][a < b])
        return cls(int(a < b))

    def wording(self, language: Language) -> str:
        options = [language.say("writing.quoted", text=option) for option in language["prose.fixed_answers"]]
        return language.say("constraints.constrained_response", options=options)

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        options = [words(fold(option)) for option in language["prose.fixed_answers"]]
        return words(fold(text)) in (options if self.right is None else [options[self.right]])


KINDS = (Bullets, Sections, Highlights, Placeholders, Json, TwoResponses, FixedAnswer)
