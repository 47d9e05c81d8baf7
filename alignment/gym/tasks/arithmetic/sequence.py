"""Continue a sequence: by a step, a growing step, a factor, a factor and a step, or the sum of the last two."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number


def generate(draw: Draw) -> Problem:
    rng = draw.rng
    terms, step, factor = [rng.randint(1, 30)], rng.randint(2, 9), rng.randint(2, 4)
    while len(terms) < draw.level(5, 6, 6, 7, 8):
        last, before = terms[-1], terms[-2] if len(terms) > 1 else step
        steps = (last + step, last + step + factor * len(terms), last * factor, last * factor + step, last + before)
        terms.append(draw.level(*steps))
    return ask(Number.of(terms[-1]), terms="; ".join(map(draw.language.show, terms[:-1])))
