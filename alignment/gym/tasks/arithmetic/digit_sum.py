"""Add up a number's digits."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number


def generate(draw: Draw) -> Problem:
    number = draw.up_to(999, 99_999, 10**9, 10**15, 10**25, least=11)
    return ask(Number.of(sum(map(int, str(number)))), number=draw.language.localize(str(number)))
