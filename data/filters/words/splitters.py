"""A language's word splitter: datatrove's own choice, made fast where that gives the same words."""

import functools
from typing import Any

from datatrove.utils.word_tokenizers import (
    SpaCyTokenizer,
    WhitespaceTokenizer,
    WordTokenizer,
    load_word_tokenizer,
    strip_strings,
)

from llm_foundry.data.filters.words.simplified import simplify
from llm_foundry.shared.utils.errors import UserError, first_line

# spaCy's other languages are split by rules.
_SPACY_SEGMENTERS = ("ja", "ko", "th", "vi", "zh")


class Splitter(WordTokenizer):
    """A datatrove word tokenizer, which any of its blocks takes as `language`."""

    def __init__(self, language: str) -> None:
        super().__init__(language)
        self.stock = load_word_tokenizer(language)

    def __reduce__(self) -> tuple[Any, ...]:
        return splitter_for, (self.language,)  # without its caches

    def word_tokenize(self, text: str) -> list[str]:
        words: list[str] = self.stock.word_tokenize(text)
        return words

    def simplified_words(self, text: str) -> list[str]:
        """Return the words that MinHash takes: those of the text without case, digits, accents and punctuation."""
        return self.word_tokenize(simplify(text))

    def sent_tokenize(self, text: str) -> list[str]:
        return list(self.stock.sent_tokenize(text))

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return list(self.stock.span_tokenize(text))


class _Jieba(Splitter):
    """spaCy only wraps jieba's words, at several times their cost."""

    def word_tokenize(self, text: str) -> list[str]:
        import jieba

        if "IS_ALPHA" in text:  # datatrove has a special case for it
            return super().word_tokenize(text)
        jieba.setLogLevel("WARNING")
        words: list[str] = strip_strings(jieba.lcut(text))
        return words


@functools.cache
def splitter_for(language: str) -> Splitter:
    from llm_foundry.data.filters.words.chunks import ChunkSplitter

    stock = load_word_tokenizer(language)
    if type(stock) is WhitespaceTokenizer:
        return ChunkSplitter(language, "xx")
    if isinstance(stock, SpaCyTokenizer) and stock.language not in _SPACY_SEGMENTERS:
        return ChunkSplitter(language, stock.language)
    return _Jieba(language) if stock.language == "zh" else Splitter(language)


def check_word_splitter(language: str, download: bool) -> None:
    """Say what to install if the splitter lacks a package. With `download`, also fetch its model, if any."""
    try:
        stock = load_word_tokenizer(language)
        # Only a first use finds all that is missing, but importing spaCy takes seconds.
        if download or (isinstance(stock, SpaCyTokenizer) and stock.language in set(_SPACY_SEGMENTERS) - {"zh"}):
            stock.word_tokenize("a b")
    except (ImportError, ValueError) as error:
        raise UserError(f"The words of {language} cannot be split: {first_line(error)}.") from None
