"""Pick the earliest of some dates, which lie closer together as the difficulty rises."""

import datetime

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.dates import Date

VERIFIER = Date
CHANCE = (1 / 3, 1 / 4, 1 / 6, 1 / 9, 1 / 14)


def generate(draw: Draw) -> Problem:
    start, offsets = draw.date(), range(draw.level(5_000, 2_000, 700, 500, 400))
    dates = [start + datetime.timedelta(days) for days in draw.rng.sample(offsets, draw.level(3, 4, 6, 9, 14))]
    return ask(Date(min(dates).isoformat()), dates="\n".join(map(draw.language.show, dates)))
