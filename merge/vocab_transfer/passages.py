"""The short passages from which new rows are learned."""

import heapq
import random
from collections.abc import Container, Iterable
from typing import Any

from llm_foundry.merge.vocab_transfer.learning import MIN_PASSAGES
from llm_foundry.shared.models.tokenizer import load_backend, serialize_backend
from llm_foundry.shared.utils.batching import split_passages
from llm_foundry.shared.utils.errors import UserError

PASSAGE_TOKENS = 64


def sample_passages(texts: Iterable[str], count: int, seed: int) -> list[str]:
    """Return a uniform sample in random order. Nothing else of the text is held."""
    rng = random.Random(seed)
    passages = (each for text in texts for each in split_passages(text, 6 * PASSAGE_TOKENS) if each.strip())
    return heapq.nsmallest(count, passages, key=lambda _: rng.random())


def encode_passages(passages: list[str], tokenizer: Any, known: Container[int]) -> list[list[int]]:
    """Return each passage's first ids, without those that the model has no pieces for."""
    encodings = load_backend(serialize_backend(tokenizer)).encode_batch_fast(passages)
    encoded = ([number for number in each.ids if number in known][:PASSAGE_TOKENS] for each in encodings)
    if len(rows := [ids for ids in encoded if ids[1:]]) < MIN_PASSAGES:
        raise UserError(
            f"--input and --passages give {len(rows)} passage(s) to learn from, and it takes {MIN_PASSAGES}. "
            "Give more text, or leave --input out."
        )
    return rows
