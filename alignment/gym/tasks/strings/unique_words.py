"""Drop the repeats from a list of words, keeping each first one."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.verifiers.items import Items

VERIFIER = Items


def generate(draw: Draw) -> Problem:
    words = draw.rng.choices(draw.words(draw.level(3, 4, 6, 9, 14)), k=draw.level(4, 7, 12, 20, 40))
    answer = list(dict.fromkeys(words))
    require(1 < len(answer) < len(words))
    return ask(Items(answer, "words"), words=words)
