"""Read one cell of a table."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.making.tables import draw_table
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number
CHANCE = (1 / 3, 1 / 5, 1 / 8, 1 / 14, 1 / 20)


def generate(draw: Draw) -> Problem:
    rows, table = draw_table(draw, 3, 5, 8, 14, 20)
    row = draw.rng.choice(rows)
    template, answer = draw.rng.choice([("ask", row.points), ("age", row.age)])
    who = next(person for person in draw.language.get_table("words.people") if str(person) == row.name)
    return ask(Number.of(answer), template, table=table, who=who)
