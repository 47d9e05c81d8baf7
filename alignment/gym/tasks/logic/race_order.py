"""Find who took a place in a race, from who finished ahead of whom."""

import itertools

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.choice import Choice

VERIFIER = Choice


def generate(draw: Draw) -> Problem:
    people = draw.people(draw.level(3, 4, 5, 7, 10))
    pairs = itertools.pairwise(people)
    facts = [draw.say(draw.rng.choice(["ahead", "behind"]), first=first, second=second) for first, second in pairs]
    draw.rng.shuffle(facts)
    place = draw.rng.randrange(len(people))
    ordinal = draw.language["words.places"][place]
    return ask(Choice.among(people[place], people), n=len(people), facts=" ".join(facts), place=ordinal)
