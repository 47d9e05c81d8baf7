"""Work out an expression in the right order of operations."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number


def generate(draw: Draw) -> Problem:
    text, value, _ = _draw_expression(draw, draw.level(2, 3, 4, 6, 8))
    return ask(Number.of(value), expression=text)


def _draw_expression(draw: Draw, operations: int) -> tuple[str, int, bool]:
    """Return its text, its value, and whether it is a sum or difference, which may need brackets."""
    if operations == 0:
        number = draw.up_to(9, 12, 15, 20, 30)
        return draw.language.show(number), number, False
    on_left = draw.rng.randrange(operations)
    left, a, left_is_sum = _draw_expression(draw, on_left)
    right, b, right_is_sum = _draw_expression(draw, operations - 1 - on_left)
    sign = draw.rng.choice("+-×")
    left = f"({left})" if left_is_sum and sign == "×" else left
    right = f"({right})" if right_is_sum else right
    return f"{left} {sign} {right}", {"+": a + b, "-": a - b, "×": a * b}[sign], sign != "×"
