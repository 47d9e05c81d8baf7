"""A check that free text is a real attempt at writing. It guards against reward hacking, and judges no quality."""

import zlib
from collections import Counter

import regex

from llm_foundry.alignment.gym.languages import GymLanguage, load_language
from llm_foundry.shared.answers.replies import NoAttempt
from llm_foundry.shared.answers.text import clean, fold, get_ngram_overlap, split_words
from llm_foundry.shared.utils.languages import script_share

_STEM = 4  # letters that two forms of a word are taken to share
_SENTENCE_END = regex.compile(r"(?<![.!?।…])[.!?।…]++[\"'”“»’*)\]]*+(?=\s|$)")


def require_prose(text: str, prompt: str, language: GymLanguage | None, min_words: int) -> None:
    """Raise `NoAttempt` for anything else. Without a language, prose in any will do."""
    found = [word for word in split_words(fold(text)) if not word[0].isdigit()]
    if len(found) < min_words:
        raise NoAttempt(f"it has fewer than {min_words} words of its own")
    if get_ngram_overlap(text, prompt) > 0.6:
        raise NoAttempt("it copies the prompt")
    if _is_repetitive(found):
        raise NoAttempt("it repeats itself")
    if language is None:
        return
    common, english = (_get_stop_word_share(found, each) for each in (language, load_language("eng_Latn")))
    if script_share(text, language["writing.script"]) < 0.5 or common < max(english, 0.03):
        raise NoAttempt(f"it is not prose in {language.code}")


def _is_repetitive(found: list[str]) -> bool:
    triples = list(zip(found, found[1:], found[2:], strict=False))
    letters = " ".join(found)
    return (
        Counter(found).most_common(1)[0][1] > max(0.25 * len(found), 3)
        or sum(len(word) == 1 for word in found) > 0.5 * len(found)
        or len(set(triples)) < 0.6 * len(triples)
        or len(set(found)) < min(0.4 * len(found), 60)
        or len(zlib.compress(letters.encode())) < 0.15 * len(letters)
    )


def _get_stop_word_share(found: list[str], language: GymLanguage) -> float:
    common = set(map(fold, language["words.common"]))
    return sum(word in common for word in found) / len(found)


def get_stems(text: str, language: GymLanguage) -> set[str]:
    """Return the beginnings of the words that carry a text's meaning."""
    common = set(map(fold, language["words.common"]))
    return {word[:_STEM] for word in split_words(fold(text)) if len(word) >= _STEM and word not in common}


def count_sentences(text: str, language: GymLanguage) -> int:
    """Count sentences. An initial, an ordinal such as the German "3." and an abbreviation end none."""
    abbreviations = {fold(clean(word)) for word in language["writing.abbreviations"]}
    count = start = 0
    for end in _SENTENCE_END.finditer(text):
        last = fold("".join(text[max(start, end.start() - 20) : end.start()].split()[-1:])).lstrip("(\"'*")
        if end[0] == "." and (last in abbreviations or regex.fullmatch(r"\p{L}|\d\d?", last)):
            continue
        count += _has_letters(text[start : end.start()])
        start = end.end()
    return count + _has_letters(text[start:])


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))
