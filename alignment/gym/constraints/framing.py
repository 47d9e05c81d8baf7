"""Constraints on how a reply begins and ends."""

from typing import Self

import regex

from llm_foundry.alignment.gym.constraints.base import Constraint, DrawOrder, SolutionDraft
from llm_foundry.alignment.gym.languages import GymLanguage
from llm_foundry.shared.answers.text import fold, split_words


class Title(Constraint):
    """A title in <<double angle brackets>>."""

    name = "detectable_format:title"
    order, uses = DrawOrder.FRAME, ("title",)

    @classmethod
    def draw(cls, draft: SolutionDraft) -> Self:
        draft.write(f"<<{draft.language[f'topics.{draft.topic}.title']}>>\n\n{draft.text}")
        return cls()

    def is_met(self, text: str, language: GymLanguage, soft: bool) -> bool:
        return any(map(split_words, regex.findall(r"<<([^<>\n]++)>>", text)))


class Postscript(Constraint):
    """A postscript after a given marker, such as "P.S."."""

    name = "detectable_content:postscript"
    order, uses = DrawOrder.POSTSCRIPT, ("postscript", "spelling")
    postscript_marker: str

    @classmethod
    def draw(cls, draft: SolutionDraft) -> Self:
        marker = draft.rng.choice(draft.language["prose.postscript_markers"])
        draft.write(f"{draft.text}\n\n{marker} {draft.language['prose.postscript']}")
        return cls(marker)

    def is_met(self, text: str, language: GymLanguage, soft: bool) -> bool:
        marker = r"\. ?".join(map(regex.escape, fold(self.postscript_marker).rstrip(".:").split(".")))
        parts = regex.split(rf"(?<=\n[*_ ]{{0,3}}|[.!?।] )(?<!\b\w\. ){marker}(?!\w)", fold(text), maxsplit=1)
        return len(parts) == 2 and all(map(split_words, parts))


class EndPhrase(Constraint):
    """The reply ends with a given phrase."""

    name = "startend:end_checker"
    order, uses = DrawOrder.FRAME, ("end", "postscript", "spelling")
    end_phrase: str

    @classmethod
    def draw(cls, draft: SolutionDraft) -> Self:
        phrase = draft.rng.choice(draft.language["prose.endings"])
        draft.write(f"{draft.text} {phrase}")
        return cls(phrase)

    def is_met(self, text: str, language: GymLanguage, soft: bool) -> bool:
        closing = "".join(pair[1] for pair in language["writing.quotes"])
        return fold(text).rstrip(closing + "* \n").endswith(fold(self.end_phrase).strip())


class Quotation(Constraint):
    """The whole reply is in quotation marks."""

    name = "startend:quotation"
    order, uses = DrawOrder.WRAPPING, ("start",)

    @classmethod
    def draw(cls, draft: SolutionDraft) -> Self:
        draft.write(f'"{draft.text}"')
        return cls()

    def is_met(self, text: str, language: GymLanguage, soft: bool) -> bool:
        text = text.strip()
        return len(text) > 1 and text[0] + text[-1] in language["writing.quotes"]


class RepeatRequest(Constraint):
    """The reply repeats the request, and then answers it."""

    name = "combination:repeat_prompt"
    order, uses = DrawOrder.WRAPPING, ("start", "case", "language", "layout")
    prompt_to_repeat: str

    @classmethod
    def draw(cls, draft: SolutionDraft) -> Self:
        draft.write(f"{draft.request}\n\n{draft.text}")
        return cls(draft.request)

    def is_met(self, text: str, language: GymLanguage, soft: bool) -> bool:
        request, text = fold(self.prompt_to_repeat).strip(), fold(text).strip()
        return text.startswith(request) and bool(split_words(text.removeprefix(request)))
