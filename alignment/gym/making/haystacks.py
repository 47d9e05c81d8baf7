"""Needle-in-a-haystack problems: long texts with a few sentences hidden in them."""

import regex

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, require
from llm_foundry.alignment.gym.verifiers.base import Verifier

_AFTER_SENTENCE = regex.compile(r"(?<=[.!?।。]\s|\n)")
_AFTER_SPACE = regex.compile(r"(?<=\s)")
_MAX_PIECE_CHARS = 400  # characters; a longer sentence is cut at its spaces


def draw_needles(draw: Draw, count: int) -> list[int]:
    return draw.rng.sample(range(1_000_000, 10_000_000), count)


def make_haystack(draw: Draw, verifier: Verifier, needles: list[tuple[str, object]], **slots: object) -> Problem:
    """Hide the needles, each a key and its value, and ask the task's question about the text."""
    language = draw.language
    values = [(key, language.localize(str(value)) if isinstance(value, int) else value) for key, value in needles]
    sentences = [language.say("haystack.needle", key=key, value=value) + " " for key, value in values]
    size = draw.resources.haystack_tokens or draw.level(150, 400, 1000, 2500, 6000)
    pieces = _draw_filler(draw, size - _count_tokens(draw, "".join(sentences)))
    filler = "".join(pieces)
    require(not any(str(value) in filler for _, value in needles))
    for sentence in sentences:
        pieces.insert(draw.rng.randint(0, len(pieces)), sentence)
    return Problem(verifier, {"text": "".join(pieces).strip(), **slots})


def _count_tokens(draw: Draw, text: str) -> int:
    """Count tokens, or words if there is no tokenizer."""
    return draw.resources.count_tokens(text) if draw.resources.count_tokens else len(text.split())


def _draw_filler(draw: Draw, size: int) -> list[str]:
    """Return the most sentences that fit the size: running text from the user's documents, or else our own."""
    pieces: list[str] = []
    total = 0
    while total <= size:
        more = _draw_passage(draw, size)
        pieces += more
        total += max(_count_tokens(draw, "".join(more)), 1)
    low, high = 0, len(pieces)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if _count_tokens(draw, "".join(pieces[:middle])) <= size else (low, middle - 1)
    return pieces[:low]


def _draw_passage(draw: Draw, size: int) -> list[str]:
    if not draw.resources.documents:
        topic = draw.rng.choice(list(draw.language["topics"].values()))
        sentences = draw.rng.sample(topic["sentences"], len(topic["sentences"]))
        return [f"{sentence} " for sentence in sentences[:-1]] + [f"{sentences[-1]}\n\n"]
    document, span = draw.rng.choice(draw.resources.documents), 20 * max(size, 50)
    start = draw.rng.randrange(max(len(document) - span, 1))
    sentences = _AFTER_SENTENCE.split(document[start : start + span].strip() + "\n\n")
    whole = sentences[1:] if start and len(sentences) > 3 else sentences
    return [piece for each in whole for piece in _split_sentence(each) if piece]


def _split_sentence(sentence: str) -> list[str]:
    if len(sentence) <= _MAX_PIECE_CHARS:
        return [sentence]
    parts = _AFTER_SPACE.split(sentence)
    return [part[at : at + _MAX_PIECE_CHARS] for part in parts for at in range(0, len(part), _MAX_PIECE_CHARS)]
