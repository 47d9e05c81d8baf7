"""The right answer to a maths question, and whether a reply gives it: a number, a formula or a few words.

A formula that is copied from the question earns nothing. Letter case counts only where the answer or the question's
formulas have a letter in both, as in R - r. A number's base may be left out if the question names it. Values that
differ by less than 10^-1000 are not told apart.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import regex

from llm_foundry.shared.answers.equality import is_same, split_items, to_fraction
from llm_foundry.shared.answers.formulas import read_formula, read_words
from llm_foundry.shared.answers.notation import MATH_SPAN, as_math
from llm_foundry.shared.answers.numbers import PLAIN_NUMBER, WorkLimitExceeded
from llm_foundry.shared.answers.numeric import extract_number
from llm_foundry.shared.answers.replies import MAX_STATEMENT_CHARS, ModelReply, NoAttempt, strip_bullets, strip_steps
from llm_foundry.shared.answers.text import compile_phrases, fold

_ARITHMETIC = regex.compile(r"[^-+({=][-+]|\\cdot|\)\(|\d\(")
_IN_BASE = regex.compile(r"(-?[\da-f.]++)_\{(\d{1,2})\}")
_ASKS_FOR_ORDER = regex.compile(
    r"\b(?:(?:in|de)creasing|(?:a|de)scending|that|this) order|\bfrom (?:least|\w+est) to (?:least|\w+est)\b"
)
_LETTER = regex.compile(r"\\(?:text[a-z]*+|mbox|mathrm|mathbb|begin|end) ?\{[^{}]*+\}|\\[a-zA-Z]++|([a-zA-Z])")
_STAND_INS = {"τ": "tau", "σ": "sigma", "ρ": "rho", "μ": "mu", "φ": "phi", "ω": "omega"}


@dataclass(frozen=True)
class MathAnswer:
    """A right answer. Its fields are those of a gym row's verifier."""

    answer: str
    """A number such as 42, 2.5 or 1/3, or else LaTeX in the notation of the question's language."""
    percent: bool = False
    """Whether a number counts per cent. If not, 25% is a quarter."""
    variable: str = ""

    def __post_init__(self) -> None:
        if not 0 < len(self.answer.strip()) <= MAX_STATEMENT_CHARS:
            raise ValueError(f"the answer must have from 1 to {MAX_STATEMENT_CHARS:,} characters")

    def is_given_by(self, reply: ModelReply) -> bool:
        """Judge a reply. Raises `NoAttempt`, or `WorkLimitExceeded`."""
        if (number := self.get_number(reply)) is not None:
            return self._is_number_given(number, reply)
        answer, reply = _rename_capitals(self.answer, reply) if self._get_formula(reply) else (self.answer, reply)
        if (formula := replace(self, answer=answer)._get_formula(reply)) is None:
            return reply.extract_answer(partial(_read_phrase, reply=reply)) == _read_phrase(fold(self.answer), reply)
        given = extract_formula(reply, lines=len(split_items(formula)) > 1)
        if given == formula or _differs_by_base_mark(formula, given, reply):
            return True
        ordered = bool(_ASKS_FOR_ORDER.search(fold(reply.prompt)))
        return is_same(formula, given, ordered) and not _is_copied(given, reply)

    def get_number(self, question: ModelReply) -> Fraction | None:
        """Return the answer's value, if it is one plain number. Only the prompt and the language are read."""
        if PLAIN_NUMBER.fullmatch(self.answer):
            return Fraction(self.answer)
        if self._get_formula(question) is None and regex.search(r"\d|\w \w", self.answer):
            return None  # "October 30" and "two lines"
        try:
            value, forms = extract_number(replace(question, text=as_math(self.answer), prompt=""), self.percent)
        except (NoAttempt, WorkLimitExceeded):
            return None
        is_equation = regex.search(r"[-+\d^].*=", regex.sub(r"_\{?\d+|\(\d+\)", "", self.answer))  # x + y = 0
        return None if is_equation or "power" in forms else value

    def _get_formula(self, question: ModelReply) -> str | None:
        if regex.fullmatch(r"\\(?:text|mbox)[a-z]*+ ?\{ *\p{L}{2,}\W*\}\W*", self.answer):
            return None  # a short word is no product
        try:
            return read_formula(as_math(fold(self.answer)), question, lead_in=False)
        except NoAttempt:
            return None

    def _is_number_given(self, number: Fraction, reply: ModelReply) -> bool:
        try:
            value, forms = extract_number(reply, self.percent, self.variable)
        except NoAttempt:
            try:
                given = extract_formula(reply)
            except NoAttempt:
                given = ""
            # 7! is 5040, but whoever writes 5000 + 40 has left the sum to us. A number or a list was refused above.
            is_plain = not given or len(split_items(given)) > 1 or to_fraction(given.rpartition("=")[2]) is not None
            if is_plain or _ARITHMETIC.search(given):
                raise
        else:
            return value == number and forms != {"copied"}
        if _differs_by_base_mark(str(number), given, reply):
            return True
        named = f"{self.variable}=" if self.variable else ""
        return is_same(f"{named}{number}", given) and not _is_copied(given, reply)


def extract_formula(reply: ModelReply, lines: bool = False) -> str:
    """Return the reply's formula. With `lines`, it may be a list of boxes or lines. Raises `NoAttempt`."""

    def read(statement: str) -> str | None:
        if lines and not MATH_SPAN.fullmatch(statement):
            statement = regex.sub(r",?\s*\n\s*(?=\S)", ", ", strip_bullets(statement).strip())
        return read_formula(statement, reply)

    return replace(reply, text=reply.text if lines else strip_steps(reply.text)).extract_answer(read, lines, is_same)


def _rename_capitals(answer: str, reply: ModelReply) -> tuple[str, ModelReply]:
    """Where R and r are two variables, write R as a Greek letter, since texts are compared without letter case."""
    own = set(_LETTER.findall(answer)) - {""}
    named = own | set(_LETTER.findall(" ".join(MATH_SPAN.findall(reply.prompt))))
    capitals = sorted({letter.upper() for letter in own if letter.swapcase() in named})
    if not capitals or regex.fullmatch(r"\W*[A-E]\W*", answer):  # the name of an option
        return answer, reply
    taken = fold(answer + reply.prompt + reply.text)
    unused = [letter for letter, name in _STAND_INS.items() if letter not in taken and f"\\{name}" not in taken]
    table = str.maketrans(dict(zip(capitals, unused, strict=False)))
    product = regex.compile(rf"(?i)(?<![\\\p{{L}}])[{''.join(own)}]++(?!\p{{L}})")

    def rename(text: str) -> str:
        return str(product.sub(lambda found: found[0].translate(table), text))

    return rename(answer), replace(reply, text=rename(reply.text), prompt=rename(reply.prompt))


def _read_phrase(statement: str, reply: ModelReply) -> str | None:
    lead_in = rf":\s|{compile_phrases(reply.language['replies.copulas']).pattern}"
    lead, phrase = regex.fullmatch(rf"(?s)(?P<lead>.*\w.*(?:{lead_in}))?(?P<phrase>.*)", statement).group(
        "lead", "phrase"
    )
    reply.refuse_hedges(lead or "")
    is_several = regex.search(r"\n|\w{2}[.!?।]\s+\w", statement.strip())
    return None if is_several else read_words(phrase).rstrip("!") or None


def _differs_by_base_mark(expected: str, given: str, reply: ModelReply) -> bool:
    """Tell whether they are 1010 and 1010₂, where the question names that base."""
    for marked, plain in ((expected, given), (given, expected)):
        if (found := _IN_BASE.fullmatch(marked)) and found[1] == plain:
            names = [found[2], *"|".join(reply.language["numbers.names"][int(found[2]) :][:1]).split("|")]
            base = compile_phrases(filter(None, names)).pattern
            pattern = rf"\bbas(?:e|is)\W{{1,3}}{base}" + (rf"|_\{{?{found[2]}\b" if marked is expected else "")
            return found[2] == "10" or bool(regex.search(pattern, fold(reply.prompt)))
    return False


def _is_copied(given: str, reply: ModelReply) -> bool:
    """Tell whether a formula is the question's own, which is equal to the answer of any "Simplify …"."""
    if to_fraction(given) is not None or len(split_items(given)) > 1:
        return False
    for span in MATH_SPAN.findall(fold(reply.prompt))[:50]:
        try:
            quoted = len(span) <= MAX_STATEMENT_CHARS and read_formula(regex.sub(r"\?(?=\W*$)", "", span), reply)
        except NoAttempt:
            continue
        if quoted and given in (quoted, *quoted.split("=")):
            return True
    return given in read_words(fold(reply.prompt)) and len(given) > 4
