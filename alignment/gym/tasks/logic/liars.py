"""Count the liars in a chain of people who each speak about the one before."""

import itertools

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number
CHANCE = (0.28, 0.24, 0.19, 0.17, 0.13)  # of the commonest count


def generate(draw: Draw) -> Problem:
    people = draw.people(draw.rng.randint(*draw.level((5, 8), (6, 10), (8, 12), (11, 15), (14, 20))))
    liars = set(map(str, draw.rng.sample(people, draw.rng.randrange(len(people)))))
    require(str(people[0]) not in liars)
    said = [
        draw.say("vouch" if (str(who) in liars) == (str(other) in liars) else "accuse", who=who, other=other)
        for other, who in itertools.pairwise(people)
    ]
    if draw.difficulty >= 3:
        draw.rng.shuffle(said)
    return ask(Number.of(len(liars)), who=people[0], claims=" ".join(said))
