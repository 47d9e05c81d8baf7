"""Name the word at a position in a list."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.making.word_lists import draw_word_list
from llm_foundry.alignment.gym.verifiers.choice import Choice

VERIFIER = Choice
CHANCE = (0.4, 0.29, 0.18, 0.11, 0.06)  # of the list's first word


def generate(draw: Draw) -> Problem:
    words = draw_word_list(draw)
    place = draw.rng.randrange(len(words))
    return ask(Choice.among(words[place], words), words=words, n=place + 1)
