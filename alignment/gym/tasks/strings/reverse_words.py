"""Put words in reverse order."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.items import Items

VERIFIER = Items


def generate(draw: Draw) -> Problem:
    words = draw.words(draw.level(2, 4, 6, 10, 18))
    return ask(Items(words[::-1], "words"), words=words)
