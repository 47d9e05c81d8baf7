"""Count the rows above a limit."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.making.tables import draw_table
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number
CHANCE = (0.22, 0.16, 0.12, 0.09, 0.07)  # of the commonest count


def generate(draw: Draw) -> Problem:
    rows, table = draw_table(draw, 5, 7, 10, 14, 20)
    limit = draw.rng.choice(rows).points - draw.rng.randint(0, 1)  # at the edge, where "more than" matters
    require(limit > 1)
    return ask(Number.of(sum(row.points > limit for row in rows)), table=table, n=limit)
