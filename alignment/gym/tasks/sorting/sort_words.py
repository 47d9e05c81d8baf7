"""Sort words alphabetically."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, require
from llm_foundry.alignment.gym.verifiers.items import Items

VERIFIER = Items
CHANCE = (1 / 5, 1 / 23, 0, 0, 0)


def generate(draw: Draw) -> Problem:
    words = draw.words(draw.level(3, 4, 6, 10, 16))
    answer = sorted(words, key=draw.language["words.nouns"].index)  # each language lists them in its own order
    require(answer != words)
    return Problem(Items(answer, "words"), {"words": words}, subject=str(answer))
