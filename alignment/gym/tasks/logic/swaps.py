"""Follow cards as people swap them."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number
CHANCE = (1 / 3, 1 / 3, 1 / 4, 1 / 5, 1 / 7)


def generate(draw: Draw) -> Problem:
    people = draw.people(draw.level(3, 3, 4, 5, 7))
    cards = draw.rng.sample(range(1, 50), len(people))
    start, told = [draw.say("holds", who=who, card=card) for who, card in zip(people, cards, strict=True)], []
    for _ in range(draw.level(1, 3, 5, 8, 14)):
        a, b = draw.rng.sample(range(len(people)), 2)
        cards[a], cards[b] = cards[b], cards[a]
        told.append(draw.say("swap", who=people[a], other=people[b]))
    place = draw.rng.randrange(len(people))
    return ask(Number.of(cards[place]), start=" ".join(start), swaps=" ".join(told), who=people[place])
