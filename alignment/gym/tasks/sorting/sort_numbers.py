"""Sort whole numbers, up or down."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, require
from llm_foundry.alignment.gym.verifiers.items import Items

VERIFIER = Items
CHANCE = (1 / 5, 0, 0, 0, 0)


def generate(draw: Draw) -> Problem:
    span = draw.level(range(1, 30), range(1, 100), range(1, 999), range(-99, 999), range(-999, 999))
    numbers, down = draw.rng.sample(span, draw.level(3, 5, 8, 14, 25)), draw.difficulty > 1 and draw.rng.random() < 0.5
    answer = sorted(numbers, reverse=down)
    require(answer != numbers)
    template = "down" if down else "ask"
    return Problem(Items.integers(answer), {"numbers": numbers}, template, subject=str(sorted(numbers)))
