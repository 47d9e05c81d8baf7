"""Solve a linear equation. The unknown is on both sides from difficulty 4."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number


def generate(draw: Draw) -> Problem:
    x = draw.up_to(20, 20, 30, 50, 200, least=draw.level(1, 1, -30, -50, -200))
    a, b, c = (draw.up_to(12, 12, 20, 30, 90) for _ in range(3))
    require(x and a != c)
    equation = draw.level(
        f"x + {b} = {x + b}",
        f"{a}x + {b} = {a * x + b}",
        f"{a}x - {b} = {a * x - b}",
        f"{a}x + {b} = {c}x + {(a - c) * x + b}",
        f"{a}(x - {b}) = {c}x + {a * (x - b) - c * x}",
    )
    return ask(Number.of(x, variable="x"), equation=draw.language.localize(equation.replace("+ -", "- ")))
