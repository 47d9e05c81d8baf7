"""datatrove's word tokenizers, without the import of torch that spaCy brings along."""

import sys
from typing import Any


def import_spacy() -> Any:
    """Import spaCy with torch hidden. Splitting words never uses torch, and loading it would delay every task."""
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        import spacy
    finally:
        if is_hidden:
            del sys.modules["torch"]
    return spacy


def load_stock_tokenizer(language: str) -> Any:
    """Return datatrove's word tokenizer for a language, with spaCy imported if its first use would import it."""
    from datatrove.utils.word_tokenizers import SpaCyTokenizer, WhitespaceTokenizer, load_word_tokenizer

    tokenizer = load_word_tokenizer(language)
    if isinstance(tokenizer, SpaCyTokenizer) or type(tokenizer) is WhitespaceTokenizer:
        import_spacy()
    return tokenizer
