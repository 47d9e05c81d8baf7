"""Add a duration to a time of day."""

import datetime

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.verifiers.dates import Time

VERIFIER = Time


def generate(draw: Draw) -> Problem:
    step = draw.level(5, 5, 1, 1, 1)
    start = draw.rng.randrange(6 * 60, draw.level(20, 18, 16, 24, 24) * 60, step)
    minutes = draw.rng.randrange(10, draw.level(60, 180, 400, 900, 3_000), step)
    hour, minute = divmod((start + minutes) % (24 * 60), 60)
    require(minute and minutes % (24 * 60))
    return ask(Time(f"{hour:02}:{minute:02}"), start=datetime.time(*divmod(start, 60)), n=minutes)
