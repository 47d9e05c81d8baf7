"""Reduce a fraction. Only its lowest terms are right."""

import math
from fractions import Fraction

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number


def generate(draw: Draw) -> Problem:
    bottom, factor = draw.up_to(10, 15, 30, 60, 200, least=5), draw.up_to(5, 9, 15, 40, 99)
    top = draw.rng.randint(1, bottom - 1)
    require(math.gcd(top, bottom) == 1)
    shown = draw.language.localize(f"{top * factor}/{bottom * factor}")
    return ask(Number.of(Fraction(top, bottom), form="lowest"), fraction=shown)
