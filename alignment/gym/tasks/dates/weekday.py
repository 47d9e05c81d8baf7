"""Name the day of the week some days from now, or from difficulty 3 also some days ago."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.verifiers.choice import Choice

VERIFIER = Choice
CHANCE = (0.27, 0.25, 0.18, 1 / 6, 1 / 6)  # never today, and easy test splits are small and uneven


def generate(draw: Draw) -> Problem:
    names = draw.language["dates.weekdays"]
    today, days = draw.rng.randrange(7), draw.up_to(13, 30, 100, 1_000, 100_000, least=1)
    require(days % 7)
    back = draw.difficulty >= 3 and draw.rng.random() < 0.5
    answer = names[(today + (-days if back else days)) % 7][0]
    return ask(Choice(answer, names), "ago" if back else "ask", today=names[today][0], n=days)
