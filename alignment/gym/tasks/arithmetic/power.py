"""Raise a number to a power. Writing the power again is no answer."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number


def generate(draw: Draw) -> Problem:
    base = draw.up_to(30, 15, 20, 30, 60)
    exponent = draw.rng.randint(*draw.level((2, 2), (2, 4), (3, 5), (3, 6), (4, 7)))
    return ask(Number.of(base**exponent), base=base, exponent=exponent)
