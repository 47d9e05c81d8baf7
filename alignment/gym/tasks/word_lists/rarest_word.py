"""Find the rarest word of a list."""

from collections import Counter

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.making.word_lists import draw_word_list
from llm_foundry.alignment.gym.verifiers.choice import Choice

VERIFIER = Choice


def generate(draw: Draw) -> Problem:
    words = draw_word_list(draw)
    (_, next_least), (word, least) = Counter(words).most_common()[-2:]
    require(least < next_least)
    return ask(Choice.among(word, words), words=words)
