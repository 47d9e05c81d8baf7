"""Shuffled lists of words, in which every word has a known count."""

from llm_foundry.alignment.gym.making.drawing import Draw


def draw_word_list(draw: Draw) -> list[str]:
    size = draw.resources.list_words or draw.level(10, 20, 50, 150, 500)
    kinds = draw.words(max(3, min(round(size**0.5), 30, size // 2)))
    weights = [draw.rng.random() + 0.2 for _ in kinds]
    words = kinds + draw.rng.choices(kinds, weights, k=size - len(kinds))
    draw.rng.shuffle(words)
    return words
