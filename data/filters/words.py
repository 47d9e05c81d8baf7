"""Checking, before any work starts, that a language's words can be split."""

from datatrove.utils.word_tokenizers import SpaCyTokenizer, load_word_tokenizer

from llm_foundry.shared.errors import UserError, first_line

_SPACY_WITH_OWN_PACKAGES = ("ja", "ko", "th", "vi")


def check_word_splitter(language: str, download: bool) -> None:
    """Say what to install if the splitter lacks a package. With `download`, also fetch its model, if any."""
    try:
        splitter = load_word_tokenizer(language)
        # Only a first use finds all that is missing, but importing spaCy takes seconds.
        needs_more = isinstance(splitter, SpaCyTokenizer) and splitter.language in _SPACY_WITH_OWN_PACKAGES
        if download or needs_more:
            splitter.word_tokenize("a b")
    except (ImportError, ValueError) as error:
        raise UserError(f"The words of {language} cannot be split: {first_line(error)}.") from None
