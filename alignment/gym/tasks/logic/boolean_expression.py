"""Say whether an expression of "and", "or" and "not" is true. A guess is right half of the time."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.verifiers.choice import Choice

VERIFIER = Choice
CHANCE = (None, None, 0.5, 0.5, 0.5)  # there are so few short expressions that a split may have mostly one answer


def generate(draw: Draw) -> Problem:
    wanted = draw.rng.random() < 0.5
    text, value = _draw_expression(draw, draw.level(2, 3, 5, 8, 12))
    require(value == wanted)
    options = [draw.language["replies.false"], draw.language["replies.true"]]
    return ask(Choice(options[value][0], options), expression=text[1:-1])


def _draw_expression(draw: Draw, operations: int) -> tuple[str, bool]:
    if operations == 0:
        value = draw.rng.random() < 0.5
        return draw.language["replies.true" if value else "replies.false"][0], value
    word = draw.rng.choice(["and", "or", "not"])
    if word == "not":
        text, value = _draw_expression(draw, operations - 1)
        return f"({draw.say('not', a=text)})", not value
    on_left = draw.rng.randrange(operations)
    (left, a), (right, b) = _draw_expression(draw, on_left), _draw_expression(draw, operations - 1 - on_left)
    return f"({draw.say(word, a=left, b=right)})", (a and b) if word == "and" else (a or b)
