"""Find the date some days after or before another."""

import datetime

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.dates import Date

VERIFIER = Date


def generate(draw: Draw) -> Problem:
    start, days = draw.date(), draw.up_to(9, 40, 120, 500, 4_000, least=1)
    back = draw.difficulty >= 3 and draw.rng.random() < 0.5
    end = start + datetime.timedelta(-days if back else days)
    return ask(Date(end.isoformat()), "before" if back else "ask", date=start, n=days)
