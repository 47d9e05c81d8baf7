"""Solve two linear equations. The values may be named in either order, or given as x and then y."""

import regex

from llm_foundry.alignment.gym.languages import GymLanguage
from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.verifiers.items import Items


class XYValues(Items):
    """Verifier of the values of x and y."""

    def find_items(self, statement: str, language: GymLanguage) -> list[str]:
        values = super().find_items(statement, language)
        names = regex.findall(r"\b([xy])\**+ ?=", statement)
        if len(names) == len(values) and names != ["x", "y"]:
            return values[::-1] if names == ["y", "x"] else [*values, *names]
        return values


VERIFIER = XYValues


def generate(draw: Draw) -> Problem:
    x, y = (draw.up_to(12, 12, 15, 30, 90, least=draw.level(1, 1, -15, -30, -90)) for _ in range(2))
    a, b, c, d = (draw.up_to(1, 3, 6, 12, 25, least=1) for _ in range(4))
    require(x != y)
    lines = f"{a}x + {b}y = {a * x + b * y}\n{c}x - {d}y = {c * x - d * y}"  # the signs keep them independent
    return ask(XYValues.integers([x, y]), equations=draw.language.localize(regex.sub(r"\b1(?=[xy])", "", lines)))
