"""Work out the change after shopping, in the language's currency."""

from decimal import Decimal

from llm_foundry.alignment.gym.languages import Money
from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number


def generate(draw: Draw) -> Problem:
    unit = draw.level(100, 100, 50, 5, 1)  # cents
    things = draw.things(draw.level(1, 2, 2, 3, 4))
    bought = [(thing, draw.up_to(4, 5, 6, 9, 15), draw.rng.randrange(100, 1000, unit)) for thing in things]
    cost = sum(n * price for _, n, price in bought)
    paid = next(note for note in (10, 20, 50, 100, 200, 500, 1000) if note * 100 > cost) * 100
    goods = [draw.say("goods", thing=thing, n=n, price=Money(price)) for thing, n, price in bought]
    return ask(Number.of(Decimal(paid - cost) / 100), who=draw.people(1)[0], goods=goods, paid=Money(paid))
