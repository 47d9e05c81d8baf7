"""A list, which must be complete and have nothing extra. So an "or" in it wins nothing, and is allowed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

import regex

from llm_foundry.alignment.gym.languages import Language
from llm_foundry.alignment.gym.parsing.numbers import respell
from llm_foundry.alignment.gym.parsing.replies import LONGEST_STATEMENT, Reply, Unclear, without_bullets
from llm_foundry.alignment.gym.parsing.text import any_of, fold, words
from llm_foundry.alignment.gym.verifiers.base import Verifier

_LEAD_IN_WORDS, _WORDS_PER_ITEM = 20, 10
_PATTERNS = {
    # With their points and slashes, so that 2.5 and 2/5 are not a 2 and a 5. The 1 of x1 is no item.
    "integers": regex.compile(r"(?<![\p{L}\d]|\p{L}\{)-?\d++(?:[./^]\d++)*+"),
    "uuids": regex.compile(r"(?<![\w-])[0-9a-f]{4,}+(?:-[0-9a-f]++){2,}+(?![\w-])"),
}


@dataclass(frozen=True)
class Items(Verifier):
    answer: list[str]
    kind: Literal["integers", "words", "uuids"]
    ordered: bool = True

    def __post_init__(self) -> None:
        if not self.answer:
            raise ValueError("the answer has no items")

    @classmethod
    def integers(cls, numbers: Iterable[int], ordered: bool = True) -> Self:
        return cls(list(map(str, numbers)), "integers", ordered)

    def written(self, language: Language) -> str:
        return language.show([language.digits(item) if self.kind == "integers" else item for item in self.answer])

    def checks(self, reply: Reply) -> dict[str, bool]:
        def read(statement: str) -> list[str] | None:
            found = self._without_question(without_bullets(statement), reply)
            if len(words(statement)) > _LEAD_IN_WORDS + _WORDS_PER_ITEM * len(found):
                return None  # a pasted haystack has the needle in it too
            if found and any_of(reply.language["replies.negations"]).search(statement):
                raise Unclear("it takes its answer back")
            return self._arranged(found) or None

        return {"answer": reply.answer(read, lines=True) == self._arranged([fold(item) for item in self.answer])}

    def _without_question(self, statement: str, reply: Reply) -> list[str]:
        """Return the items, but for a lead-in that restates the question's: "The prime factors of 6 are 2 and 3"."""
        language = reply.language
        verb = regex.search(f":|{any_of(language['replies.copulas']).pattern}", statement)
        if verb and self.kind == "integers" and len(reply.prompt) < LONGEST_STATEMENT:
            lead, rest = (
                self.items_in(part, language) for part in (statement[: verb.start()], statement[verb.end() :])
            )
            if lead and rest and lead == self.items_in(fold(reply.prompt), language):
                return rest
        return self.items_in(statement, language)

    def _arranged(self, items: list[str]) -> list[str]:
        return items if self.ordered else sorted(items)

    def items_in(self, statement: str, language: Language) -> list[str]:
        statement = respell(statement)
        if self.kind != "words":
            return list(_PATTERNS[self.kind].findall(statement))
        # After a lead-in, every word is an item: one that the question never had makes the list wrong.
        first = any_of([*language["words.nouns"], *self.answer]).search(statement)
        if not first:
            return []
        start = 0 if statement[: first.start()].rstrip("\"'*` ").endswith(",") else first.start()
        joints = {*map(fold, language["words.common"])} - {*map(fold, language["words.nouns"])}
        return [word for word in words(statement[start:]) if word not in joints]
