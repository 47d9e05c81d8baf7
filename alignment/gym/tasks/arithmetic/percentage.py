"""Take a percentage of a number, or say what percentage one number is of another."""

from decimal import Decimal

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number


def generate(draw: Draw) -> Problem:
    step = draw.level(10, 5, 5, 1, 1)
    percent = draw.rng.randrange(step, 100, step)
    whole = draw.up_to(20, 30, 100, 500, 9_999) * draw.level(10, 20, 4, 2, 1)
    require(whole != 100)
    part = (Decimal(percent * whole) / 100).normalize()
    if draw.difficulty >= 3 and draw.rng.random() < 0.5:
        return ask(Number.of(percent, percent=True), "share", part=part, whole=whole)
    return ask(Number.of(part), percent=percent, whole=whole)
