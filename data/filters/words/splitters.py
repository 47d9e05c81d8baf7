"""Choosing a language's word splitter: datatrove's own choice, made fast where that gives the same words."""

from datatrove.utils.word_tokenizers import SpaCyTokenizer, WhitespaceTokenizer, load_word_tokenizer, strip_strings

from llm_foundry.data.filters.words.base import WordSplitter, get_shared_splitter
from llm_foundry.data.filters.words.chunks import ChunkSplitter
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.word_tokenizers import load_stock_tokenizer

# spaCy's other languages are split by rules.
_SPACY_SEGMENTERS = ("ja", "ko", "th", "vi", "zh")


class _JiebaSplitter(WordSplitter):
    """A splitter that calls jieba directly. spaCy only wraps jieba's words, at several times their cost."""

    def word_tokenize(self, text: str) -> list[str]:
        import jieba

        if "IS_ALPHA" in text:  # datatrove has a special case for it
            return super().word_tokenize(text)
        jieba.setLogLevel("WARNING")
        words: list[str] = strip_strings(jieba.lcut(text))
        return words


def get_word_splitter(language: str) -> WordSplitter:
    stock = load_word_tokenizer(language)
    is_rule_based = isinstance(stock, SpaCyTokenizer) and stock.language not in _SPACY_SEGMENTERS
    if is_rule_based or type(stock) is WhitespaceTokenizer:
        return get_shared_splitter(ChunkSplitter, language)
    return get_shared_splitter(_JiebaSplitter if stock.language == "zh" else WordSplitter, language)


def check_word_splitter(language: str, download: bool) -> None:
    """Say what to install if the splitter lacks a package. With `download`, also fetch its model, if any."""
    try:
        stock = load_word_tokenizer(language)
        # Only a first use finds all that is missing, but importing spaCy takes seconds.
        if download or (isinstance(stock, SpaCyTokenizer) and stock.language in set(_SPACY_SEGMENTERS) - {"zh"}):
            load_stock_tokenizer(language).word_tokenize("a b")
    except (ImportError, ValueError) as error:
        raise UserError(f"The words of {language} cannot be split: {first_line(error)}.") from None
