"""Find all the numbers of one key, and none of another."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem
from llm_foundry.alignment.gym.making.haystacks import draw_needles, make_haystack
from llm_foundry.alignment.gym.verifiers.items import Items

VERIFIER = Items


def generate(draw: Draw) -> Problem:
    key, other = draw.words(2)
    decoy, *numbers = draw_needles(draw, 1 + draw.level(2, 2, 3, 4, 6))
    needles: list[tuple[str, object]] = [(other, decoy), *((key, number) for number in numbers)]
    return make_haystack(draw, Items.integers(numbers, ordered=False), needles, key=key)
