"""Find both roots of a quadratic equation, in either order."""

import regex

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.verifiers.items import Items

VERIFIER = Items


def generate(draw: Draw) -> Problem:
    first, second = (draw.up_to(12, 12, 20, 30, 60, least=draw.level(1, -12, -20, -30, -60)) for _ in range(2))
    lead = draw.up_to(1, 1, 1, 4, 9, least=1)
    require(first and second and abs(first) != abs(second))
    equation = f"{lead}x² + {-lead * (first + second)}x + {lead * first * second} = 0".replace("+ -", "- ")
    roots = Items.integers(sorted([first, second]), ordered=False)
    return ask(roots, equation=draw.language.localize(regex.sub(r"\b1(?=x)", "", equation)))
