"""Find the most common word of a list."""

from collections import Counter

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.making.word_lists import draw_word_list
from llm_foundry.alignment.gym.verifiers.choice import Choice

VERIFIER = Choice
CHANCE = (0.53, 0.42, 0.26, 0.16, 0.08)  # of the list's first word


def generate(draw: Draw) -> Problem:
    words = draw_word_list(draw)
    (word, most), (_, next_most) = Counter(words).most_common(2)
    require(most > next_most)
    return ask(Choice.among(word, words), words=words)
