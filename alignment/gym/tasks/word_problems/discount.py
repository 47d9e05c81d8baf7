"""Find a price after a discount, or from difficulty 4 the price before it."""

from decimal import Decimal

from llm_foundry.alignment.gym.languages import Money
from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number


def generate(draw: Draw) -> Problem:
    step = draw.level(10, 5, 1, 5, 1)
    percent = draw.rng.randrange(step, 80, step)
    price = draw.up_to(20, 40, 900, 90, 9_000) * draw.level(10, 20, 1, 20, 1)
    cents = price * (100 - percent)
    if draw.difficulty >= 4:
        return ask(Number.of(price), "before", price=Money(cents), percent=percent)
    return ask(Number.of(Decimal(cents) / 100), price=Money(100 * price), percent=percent)
