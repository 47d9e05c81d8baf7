"""Find the one number that is hidden in a text."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem
from llm_foundry.alignment.gym.making.haystacks import draw_needles, make_haystack
from llm_foundry.alignment.gym.verifiers.items import Items

VERIFIER = Items


def generate(draw: Draw) -> Problem:
    (key,), (number,) = draw.words(1), draw_needles(draw, 1)
    return make_haystack(draw, Items.integers([number]), [(key, number)], key=key)
