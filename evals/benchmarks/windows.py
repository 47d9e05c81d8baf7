"""Held-out text in windows of bytes, so that models with different tokenizers score exactly the same text.

The harness cuts a text by each model's tokens, and puts a BOS before it. A chat model's BOS may be the token that opens
a turn, after which plain text is a surprise that any training on such text removes. Here a window's first word is its
context instead.

That word, or else 24 characters, is not scored, and follows a BOS only if the tokenizer adds one. Texts never go into
the chat template.
"""

import re
from typing import Any

_FIRST_WORD = re.compile(r"\s*\S{0,24}")  # or the start of a text without spaces


def cut_windows(text: str, size: int) -> list[tuple[str, str]]:
    """Return windows of at most `size` bytes, each as its first word and the rest. They end before a space."""
    windows, start = [], 0
    while start < len(text):
        window = text[start : start + size].encode()[:size].decode(errors="ignore")
        if start + len(window) < len(text) and (space := max(map(window.rfind, " \n"))) > len(window) // 2:
            window = window[:space]
        start += len(window)
        if rest := _FIRST_WORD.sub("", window, count=1):
            windows.append((window.removesuffix(rest), rest))
    return windows


def score_windows(size: int, item: dict[str, Any], likelihoods: list[float]) -> dict[str, tuple[float, int]]:
    """Return a text's metrics as the harness does, but over the bytes that were scored."""
    scored = sum(len(rest.encode()) for _, rest in cut_windows(item["text"], size))
    return dict.fromkeys(("bits_per_byte", "byte_perplexity"), (likelihoods[0], scored))
