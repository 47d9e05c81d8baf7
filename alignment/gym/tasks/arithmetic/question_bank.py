"""Answer a question from your own bank, such as GSM8K. Only with `--bank`."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem
from llm_foundry.alignment.gym.parsing.text import fold
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number


def generate(draw: Draw) -> Problem:
    question, answer = draw.resources.bank[draw.turn % len(draw.resources.bank)]
    percent = "%" in question or any(fold(word) in fold(question) for word in draw.language["numbers.percent"])
    return Problem(Number(answer, form="any", percent=percent), {"question": question}, is_split=True)
