"""Constraints on which words a reply uses."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from llm_foundry.alignment.gym.constraints.base import Constraint, Draft, Relation, Stage, claims, meets
from llm_foundry.alignment.gym.languages import Language, load_language
from llm_foundry.alignment.gym.parsing.text import any_of, fold


def _occurrences(keyword: str, text: str, language: Language) -> int:
    """Whole words count, with the language's endings: "cats" has "cat", and "category" does not."""
    return len(any_of([keyword], language["writing.endings"]).findall(fold(text)))


@dataclass(frozen=True)
class Keywords(Constraint):
    name = "keywords:existence"
    keywords: list[str]

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        return cls(draft.keywords(lambda word: _occurrences(word, draft.text(), draft.language), 3))

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return all(_occurrences(keyword, text, language) for keyword in self.keywords)


@dataclass(frozen=True)
class KeywordFrequency(Constraint):
    name = "keywords:frequency"
    keyword: str
    relation: Relation
    frequency: int

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        (keyword,) = draft.keywords(lambda word: _occurrences(word, draft.text(), draft.language), 1)
        return cls(keyword, *draft.bound(_occurrences(keyword, draft.text(), draft.language), 0))

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return meets(_occurrences(self.keyword, text, language), self.relation, self.frequency)


@dataclass(frozen=True)
class ForbiddenWords(Constraint):
    name = "keywords:forbidden_words"
    forbidden_words: list[str]

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        return cls(draft.keywords(lambda word: fold(word) not in fold(draft.text()), 3))

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        return not any(_occurrences(word, text, language) for word in self.forbidden_words)


@dataclass(frozen=True)
class ResponseLanguage(Constraint):
    name = "language:response_language"
    stage, uses = Stage.LANGUAGE, claims("language")
    language: str
    """One of langdetect's codes."""

    def __post_init__(self) -> None:
        if self.language not in _detectors().get_lang_list():
            raise ValueError(f"langdetect does not know the language '{self.language}'")

    @classmethod
    def draw(cls, draft: Draft) -> Self:
        code = draft.rng.choice(list(draft.language["prose.languages"]))
        draft.language = load_language(code)
        return cls(code)

    def wording(self, language: Language) -> str:
        return language.say("constraints.response_language", language=language["prose.languages"][self.language])

    def holds(self, text: str, language: Language, soft: bool) -> bool:
        from langdetect import LangDetectException

        detector = _detectors().create()
        detector.append(text.lower())  # it passes over words in capitals
        try:
            return bool(detector.detect() == self.language)
        except LangDetectException:  # the text has no letters
            return False


@functools.cache
def _detectors() -> Any:
    """Left alone, langdetect samples at random and loads its profiles in the disk's order."""
    from langdetect.detector_factory import PROFILES_DIRECTORY, DetectorFactory

    factory = DetectorFactory()
    factory.set_seed(0)
    factory.load_json_profile([path.read_text("utf-8") for path in sorted(Path(PROFILES_DIRECTORY).iterdir())])
    return factory


KINDS = (Keywords, KeywordFrequency, ForbiddenWords, ResponseLanguage)
