"""Count one word in a list."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.making.word_lists import draw_word_list
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number
CHANCE = (0.27, 0.18, 0.13, 0.08, 0.05)  # of the commonest count


def generate(draw: Draw) -> Problem:
    words = draw_word_list(draw)
    word = draw.rng.choice(words)
    return ask(Number.of(words.count(word)), words=words, word=word)
