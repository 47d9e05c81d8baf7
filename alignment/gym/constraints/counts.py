"""Constraints on length. Soft mode loosens these, and no others."""

from dataclasses import dataclass
from typing import Self

import regex

from llm_foundry.alignment.gym.constraints.base import Constraint, Draft, Relation, Stage, claims, meets
from llm_foundry.alignment.gym.languages import Language
from llm_foundry.alignment.gym.parsing.prose import count_sentences
from llm_foundry.alignment.gym.parsing.text import fold, words


@dataclass(frozen=True)
class WordCount(Constraint):
    name = "length_constraints:number_words"
    relation: Relation
    num_words: int

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        return cls(*draft.bound(len(words(draft.text())), 5, step=5))

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return meets(len(words(text)), self.relation, self.num_words, soft * self.num_words / 10)


@dataclass(frozen=True)
class SentenceCount(Constraint):
    name = "length_constraints:number_sentences"
    relation: Relation
    num_sentences: int

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        return cls(*draft.bound(count_sentences(draft.text(), draft.language), 1))

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return meets(count_sentences(text, language), self.relation, self.num_sentences, soft)


@dataclass(frozen=True)
class ParagraphCount(Constraint):
    name = "length_constraints:number_paragraphs"
    stage, uses = Stage.LAYOUT, claims("layout")
    num_paragraphs: int

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        draft.write("\n\n***\n\n".join(parts := draft.parts(5)))
        return cls(len(parts))

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        parts = text.strip().removeprefix("***").removesuffix("***").split("***")
        return len(parts) == self.num_paragraphs and all(map(words, parts))


@dataclass(frozen=True)
class FirstWord(Constraint):
    name = "length_constraints:nth_paragraph_first_word"
    stage, uses = Stage.LAYOUT, claims("layout title postscript spelling")
    num_paragraphs: int
    nth_paragraph: int
    first_word: str

    def __post_init__(self) -> None:
        if not 1 <= self.nth_paragraph <= self.num_paragraphs:
            raise ValueError(f"there is no paragraph {self.nth_paragraph} among {self.num_paragraphs}")

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        draft.write("\n\n".join(parts := draft.parts(5)))
        place = draft.rng.randrange(len(parts))
        return cls(len(parts), place + 1, words(parts[place])[0])

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        for gap in [r"\n[ \t]*+\n", r"\n"][: 1 + soft]:
            paragraphs = [found for part in regex.split(gap, text) if (found := words(fold(part)))]
            if len(paragraphs) == self.num_paragraphs:
                return paragraphs[self.nth_paragraph - 1][0] == fold(self.first_word)
        return False


KINDS = (WordCount, SentenceCount, ParagraphCount, FirstWord)
