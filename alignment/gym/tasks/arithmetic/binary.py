"""Write a number in base 2."""

import regex

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.exact import Exact

_NOTATION = regex.compile(r"₂|₁₀|(?<=[\d)}])_\{?(?:2|10)\b\}?|\b0b|(?<=\b[01]{1,4}) (?=[01]{4}\b)")
_LEADING_ZEROS = regex.compile(r"(?<![\w.,]|\d[, -]{1,3})0++(?=1)")


class Binary(Exact):
    """Verifier of a binary number, which may have a base mark, spaces or leading zeros."""

    def strip_notation(self, statement: str) -> str:
        return str(_LEADING_ZEROS.sub("", _NOTATION.sub("", statement)))


VERIFIER = Binary


def generate(draw: Draw) -> Problem:
    number = draw.up_to(63, 255, 1_023, 16_383, 2**20)
    return ask(Binary(draw.language.localize(f"{number:b}")), number=number)
