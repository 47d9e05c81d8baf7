"""Count a letter in a string."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number
CHANCE = (0.19, 0.12, 0.09, 0.06, 0.04)  # of the commonest count


def generate(draw: Draw) -> Problem:
    letter, size = draw.letters(1), draw.level(10, 16, 25, 45, 90)
    letters = [*letter * draw.rng.randint(1, size * 2 // 3), *draw.letters(size)][:size]
    draw.rng.shuffle(letters)
    return ask(Number.of(letters.count(letter)), letter=letter, text="".join(letters))
