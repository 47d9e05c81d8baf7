"""Name the word at a position in a list."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.making.word_lists import word_list
from llm_foundry.alignment.gym.verifiers.choice import Choice

VERIFIER = Choice
CHANCE = (0.4, 0.29, 0.18, 0.11, 0.06)  # of the list's first word


def generate(draw: Draw) -> Problem:
    listed = word_list(draw)
    place = draw.rng.randrange(len(listed))
    return ask(Choice.among(listed[place], listed), words=listed, n=place + 1)
