"""Constraints on letters, their case, and commas."""

from dataclasses import dataclass
from typing import Self

import regex

from llm_foundry.alignment.gym.constraints.base import Constraint, Draft, Relation, Stage, claims, meets
from llm_foundry.alignment.gym.languages import Language
from llm_foundry.alignment.gym.parsing.text import words

_COMMA = regex.compile("[,，、،‚﹐]")


def _capital_words(text: str) -> int:
    return sum(word.isupper() and len(word) > 1 for word in words(text))


@dataclass(frozen=True)
class LetterFrequency(Constraint):
    name = "keywords:letter_frequency"
    letter: str
    let_relation: Relation
    let_frequency: int

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        letter = draft.rng.choice(draft.language["writing.alphabet"])
        return cls(letter, *draft.bound(draft.text().lower().count(letter), 2))

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return meets(text.lower().count(self.letter.lower()), self.let_relation, self.let_frequency)


@dataclass(frozen=True)
class AllCapitals(Constraint):
    name = "change_case:english_capital"
    stage, uses, needs_case = Stage.CASE, claims("case spelling marker"), True

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        draft.write(draft.text().upper())
        return cls()

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return text.replace("ß", "").isupper()  # German keeps it among capitals


@dataclass(frozen=True)
class AllLowercase(Constraint):
    name = "change_case:english_lowercase"
    stage, uses, needs_case = Stage.CASE, claims("case spelling marker"), True

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        draft.write(draft.text().lower())
        return cls()

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return text.islower()


@dataclass(frozen=True)
class CapitalWords(Constraint):
    name = "change_case:capital_word_frequency"
    stage, uses, needs_case = Stage.CASE, claims("case"), True
    capital_relation: Relation
    capital_frequency: int

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        draft.write(
            regex.sub(r"(?<= )\p{Ll}{4,}\b", lambda word: word[0].upper(), draft.text(), draft.rng.randint(1, 8))
        )
        return cls(*draft.bound(_capital_words(draft.text()), 1))

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return meets(_capital_words(text), self.capital_relation, self.capital_frequency)


@dataclass(frozen=True)
class NoCommas(Constraint):
    name = "punctuation:no_comma"

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return not _COMMA.search(text)


KINDS = (LetterFrequency, AllCapitals, AllLowercase, CapitalWords, NoCommas)
