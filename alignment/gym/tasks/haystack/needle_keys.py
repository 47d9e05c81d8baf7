"""Find the numbers of several keys, in the order that is asked for, among those of other keys."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem
from llm_foundry.alignment.gym.making.haystacks import draw_needles, make_haystack
from llm_foundry.alignment.gym.verifiers.items import Items

VERIFIER = Items


def generate(draw: Draw) -> Problem:
    asked = draw.level(2, 2, 3, 4, 5)
    keys, numbers = draw.words(asked + draw.difficulty), draw_needles(draw, asked + draw.difficulty)
    quoted = [draw.language.say("writing.quoted", text=key) for key in keys[:asked]]
    return make_haystack(draw, Items.integers(numbers[:asked]), list(zip(keys, numbers, strict=True)), keys=quoted)
