"""Numeric answers."""

from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from typing import Any, Literal

import regex

from llm_foundry.alignment.gym.languages import GymLanguage
from llm_foundry.alignment.gym.parsing.numbers import NumberMatch, find_numbers, normalize_math
from llm_foundry.alignment.gym.parsing.replies import AmbiguousAnswer, GymReply, pick_unquoted
from llm_foundry.alignment.gym.parsing.text import compile_phrases, fold, split_words
from llm_foundry.alignment.gym.verifiers.base import Verifier

_CALCULATION = regex.compile(r"\(*+-?\d[\d.,]*+\)*+(?: ?[-+*×·÷/:x^%] ?\(*+-?\d[\d.,]*+\)*+)++ ?=")
_FUNCTION = regex.compile(r"(?<=\p{L}{3} ?)\([\d.,; ]++\) ?=")  # gcd(12, 18) =
_APPROXIMATION = regex.compile(r"(?<=/\d{1,20}) {0,3}\(?≈ {0,3}-?\d++[.,]\d++\)?")  # of a fraction
_OPERATOR_BEFORE = regex.compile(
    r"(?:(?:[\d)]|\b[xy]) ?[-+*×·÷/]|\d:|[√±<>≠≤≥^/]|[!<>]=|\\(?!boxed)[a-z]+[ {]*|\}\{)[ (]?\Z|[-^]\Z"
)
_OPERATOR_AFTER = regex.compile(r"[ )]?(?:[-+*×·÷/:] ?[(\dxy]|[\^√π<>≠≤≥]|\\[a-z])|[xyk]\b|\+")
_LIST_GAP = regex.compile(r"[^\p{L}=≈→]*")
_LEFT_SIDE = regex.compile(r"(?r)(?<!\p{L})([-+*/^()\d ]*[a-z]\b[-+*/^()\dx ]*)=[ =]*\Z")
_FORMS = {"decimal": {"decimal"}, "lowest": {"lowest"}, "any": {"decimal", "lowest", "fraction", "power"}}


@dataclass(frozen=True)
class Number(Verifier):
    """Verifier of one number, which is stored as 42, 2.5 or 1/3, and compared exactly."""

    answer: str
    form: Literal["decimal", "lowest", "any"] = "decimal"
    """By default the sum must be done: 84/7 does not answer "What is 84 ÷ 7?"."""
    percent: bool = False
    """Whether the answer counts per cent. If not, 25% is a quarter."""
    variable: str = ""

    def __post_init__(self) -> None:
        if not regex.fullmatch(r"-?[0-9]{1,300}(\.[0-9]{1,300}|/[1-9][0-9]{0,300})?", self.answer):
            raise ValueError(f"'{self.answer}' is no number such as 42, 2.5 or 1/3")

    @classmethod
    def of(cls, value: int | Decimal | Fraction, **settings: Any) -> "Number":
        return cls(_format_number(value), **settings)

    def format_answer(self, language: GymLanguage) -> str:
        return language.show(Fraction(self.answer) if "/" in self.answer else Decimal(self.answer))

    def check(self, reply: GymReply) -> dict[str, bool]:
        value, forms = self.extract_number(reply)
        return {"answer": value == Fraction(self.answer) and bool(forms & _FORMS[self.form])}

    def extract_number(self, reply: GymReply) -> tuple[Fraction, set[str]]:
        """Return the reply's number, and the forms in which it writes that."""
        forms: dict[Fraction, set[str]] = {}

        def read(statement: str) -> Fraction | None:
            if found := self._read(normalize_math(statement), reply):
                forms.setdefault(found[0], set()).add(found[1])
            return found[0] if found else None

        value = reply.extract_answer(read)
        return value, forms[value]

    def _read(self, text: str, reply: GymReply) -> tuple[Fraction, str] | None:
        language = reply.language
        if "^" in text:
            find_numbers(text, language)  # a power tower is too costly on either side of an equals sign
        text = _APPROXIMATION.sub("", _CALCULATION.sub("=", _FUNCTION.sub("=", text)))
        found = find_numbers(text, language)
        if not found:
            return _parse_number_word(text, reply)
        is_restated = len(found) > 1 and len({number.value for number in found}) == 1  # "3/2 or 1.5"
        if compile_phrases(language["replies.negations"]).search(text) or not is_restated:
            reply.refuse_hedges(text)
        number = _pick_number(found, text, reply)
        before, after = text[: number.start], text[number.end :]
        if number.value is None or _is_operand(before, after):
            raise AmbiguousAnswer("its number is malformed, or part of an expression")
        modifiers = compile_phrases(language["numbers.modifiers"])
        if modifiers.match(after.lstrip()) or modifiers.fullmatch("".join(before.split()[-1:])):
            raise AmbiguousAnswer("a word changes its number")
        for lead, _, trail in (fold(bound).partition("{n}") for bound in language["numbers.bounds"]):
            if before.endswith(lead) and after.startswith(trail):
                raise AmbiguousAnswer("it gives only a bound")
        if self.variable and (left := _LEFT_SIDE.search(before[-40:])) and left[1].strip("( ") != self.variable:
            raise AmbiguousAnswer("it gives the value of something else")
        if after.lstrip().startswith("%") and not self.percent:
            return number.value / 100, "fraction"
        return number.value, number.form


def _parse_number_word(text: str, reply: GymReply) -> tuple[Fraction, str] | None:
    """Read a small number's name, alone or opening a sentence. "One" opens too many to count there."""
    language = reply.language
    names = {fold(name): value for value, each in enumerate(language["numbers.names"]) for name in each.split("|")}
    first, *rest = split_words(text) or [""]
    if first not in names:
        return None
    is_unclear = names[first] == 1 or names.keys() & rest or compile_phrases(language["numbers.modifiers"]).search(text)
    return None if rest and (is_unclear or reply.has_hedge(text)) else (Fraction(names[first]), "decimal")


def _format_number(value: int | Decimal | Fraction) -> str:
    text = f"{value:f}" if isinstance(value, Decimal) else str(value)
    return text.rstrip("0").rstrip(".") if "." in text else text


def _is_operand(before: str, after: str) -> bool:
    return bool(_OPERATOR_BEFORE.search(before[-20:]) or _OPERATOR_AFTER.match(after))


def _pick_number(found: list[NumberMatch], text: str, reply: GymReply) -> NumberMatch:
    def given() -> list[Fraction | None]:
        return [number.value for number in find_numbers(normalize_math(fold(reply.prompt)), reply.language)]

    value = pick_unquoted([number.value for number in found], given)
    place = max(place for place, number in enumerate(found) if number.value == value)
    for one, other in pairwise(found[max(place - 1, 0) : place + 2]):
        if one.value != other.value and _LIST_GAP.fullmatch(text[one.end : other.start]):
            raise AmbiguousAnswer("it lists several numbers")
    return found[place]
