"""Constraints on how a reply begins and ends."""

from dataclasses import dataclass
from typing import Self

import regex

from llm_foundry.alignment.gym.constraints.base import Constraint, Draft, Stage, claims
from llm_foundry.alignment.gym.languages import Language
from llm_foundry.alignment.gym.parsing.text import fold, words


@dataclass(frozen=True)
class Title(Constraint):
    name = "detectable_format:title"
    stage, uses = Stage.FRAME, claims("title")

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        draft.write(f"<<{draft.language[f'topics.{draft.topic}.title']}>>\n\n{draft.text()}")
        return cls()

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return any(map(words, regex.findall(r"<<([^<>\n]++)>>", text)))


@dataclass(frozen=True)
class Postscript(Constraint):
    name = "detectable_content:postscript"
    stage, uses = Stage.POSTSCRIPT, claims("postscript spelling")
    postscript_marker: str

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        marker = draft.rng.choice(draft.language["prose.postscript_markers"])
        draft.write(f"{draft.text()}\n\n{marker} {draft.language['prose.postscript']}")
        return cls(marker)

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        marker = r"\. ?".join(map(regex.escape, fold(self.postscript_marker).rstrip(".:").split(".")))
        parts = regex.split(rf"(?<=\n[*_ ]{{0,3}}|[.!?।] )(?<!\b\w\. ){marker}(?!\w)", fold(text), maxsplit=1)
        return len(parts) == 2 and all(map(words, parts))


@dataclass(frozen=True)
class Ending(Constraint):
    name = "startend:end_checker"
    stage, uses = Stage.FRAME, claims("end postscript spelling")
    end_phrase: str

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        phrase = draft.rng.choice(draft.language["prose.endings"])
        draft.write(f"{draft.text()} {phrase}")
        return cls(phrase)

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        closing = "".join(pair[1] for pair in language["writing.quotes"])
        return fold(text).rstrip(closing + "* \n").endswith(fold(self.end_phrase).strip())


@dataclass(frozen=True)
class Quoted(Constraint):
    name = "startend:quotation"
    stage, uses = Stage.WRAPPING, claims("start")

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        draft.write(f'"{draft.text()}"')
        return cls()

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        text = text.strip()
        return len(text) > 1 and text[0] + text[-1] in language["writing.quotes"]


@dataclass(frozen=True)
class RepeatRequest(Constraint):
    name = "combination:repeat_prompt"
    stage, uses = Stage.WRAPPING, claims("start case language layout")
    prompt_to_repeat: str

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        draft.write(f"{draft.request}\n\n{draft.text()}")
        return cls(draft.request)

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        request, text = fold(self.prompt_to_repeat).strip(), fold(text).strip()
        return text.startswith(request) and bool(words(text.removeprefix(request)))


KINDS = (Title, Postscript, Ending, Quoted, RepeatRequest)
