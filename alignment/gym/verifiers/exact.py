"""One string of letters or digits, such as a Roman numeral."""

from dataclasses import dataclass

import regex

from llm_foundry.alignment.gym.languages import Language
from llm_foundry.alignment.gym.parsing.numbers import respell
from llm_foundry.alignment.gym.parsing.replies import Reply
from llm_foundry.alignment.gym.parsing.text import any_of, fold, words
from llm_foundry.alignment.gym.verifiers.base import Verifier

_SPELT_OUT = regex.compile(r"\W*+\w(?:(?:,? |-)\w)++\W*+")


@dataclass(frozen=True)
class Exact(Verifier):
    answer: str

    def __post_init__(self) -> None:
        if words(self.answer) != [self.answer]:
            raise ValueError(f"'{self.answer}' is not one string of letters or digits")

    def written(self, language: Language) -> str:
        return self.answer

    def without_notation(self, statement: str) -> str:
        """Remove what may be written around or within this kind of answer."""
        return statement

    def checks(self, reply: Reply) -> dict[str, bool]:
        lead_in = regex.compile(rf"[=:→]|{any_of(reply.language['replies.copulas']).pattern}")

        def read(statement: str) -> str | None:
            statement = respell(self.without_notation(statement))
            if _SPELT_OUT.fullmatch(statement):
                return "".join(regex.findall(r"\w", statement))
            if len(found := words(statement)) == 1:
                return found[0]
            # "The result is: cba". Only one thing may be introduced in that way.
            parts = [part for part in lead_in.splititer(statement) if part and words(part)]
            parts = [part for part in parts if not lead_in.fullmatch(part)]
            if len(parts) != 2 or len(found := words(parts[1])) != 1:
                return None
            reply.refuse_hedges(parts[0])
            return found[0]

        return {"answer": reply.answer(read) == fold(self.answer)}
