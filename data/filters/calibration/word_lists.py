"""A word list for the precision filter, from samples of a language and of its neighbours.

A word is typical of one sample against another if 95% of its uses would be there, were both equally large, and it is
expected three times in the smaller. The list has the 2,000 commonest words that are typical against every neighbour,
and as many of each neighbour's. A list from four fifths of the passages is tried on the rest, and under 95% right is a
warning. Neighbours are read with the flags of --input, except --subset and --split.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from llm_foundry.data.filters.precision.word_list import WordList, format_word_list, split_words
from llm_foundry.shared.utils.batching import split_passages
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.languages import is_written_without_spaces
from llm_foundry.shared.utils.logs import log

MIN_WORDS = 4000  # in each sample
_LEAST_SHARE, _LEAST_COUNT = 0.95, 3
_FEWEST_LISTED, _MOST_LISTED = 10, 2000
_HELD_OUT_EVERY, _GOOD_ENOUGH = 5, 0.95


class WordSample:
    """The word counts of one language's texts, of which every fifth passage is held out."""

    def __init__(self, name: str, texts: Iterable[str], language: str) -> None:
        self.name = name
        self.held_out: list[str] = []
        self.counts, self.all_counts = Counter[str](), Counter[str]()
        for number, passage in enumerate((passage for text in texts for passage in split_passages(text)), 1):
            self.all_counts.update(words := split_words(passage, language, is_written_without_spaces(language)))
            if number % _HELD_OUT_EVERY:
                self.counts.update(words)
            else:
                self.held_out.append(passage)
        if (total := self.all_counts.total()) < MIN_WORDS or not self.held_out:
            raise UserError(f"The sample of {name} has {total:,} words, and a word list needs {MIN_WORDS:,}.")


def derive_word_list(language: str, own: WordSample, neighbours: list[WordSample]) -> tuple[str, dict[str, Any]]:
    """Return the list's file and its entries for the manifest, which say how well it does on held-out passages."""
    for other in neighbours:
        if min(len(_find_typical(a.counts, b.counts)) for a, b in ((own, other), (other, own))) < _FEWEST_LISTED:
            raise UserError(f"Hardly a word tells {other.name} from {own.name}. Give more text, each in one language.")
    words, neighbour_words = _choose_words(own.counts, [other.counts for other in neighbours])
    if len(words) < _FEWEST_LISTED:
        raise UserError(f"Hardly a word tells {own.name} from all its neighbours. Give more text, or fewer of them.")
    trial = WordList(language, frozenset(words), frozenset(neighbour_words))
    kept = 1 - _measure_rejected(trial, own)
    removed = [_measure_rejected(trial, other) for other in neighbours]
    shares = ", ".join(f"{share:.1%} of {other.name}" for share, other in zip(removed, neighbours, strict=True))
    report = log.info if min(kept, *removed) >= _GOOD_ENOUGH else log.warning
    report(f"On held-out passages, the word list keeps {kept:.1%} of {own.name}, and removes {shares}.")
    words, neighbour_words = _choose_words(own.all_counts, [other.all_counts for other in neighbours])
    entries = {"words": len(words), "neighbour_words": len(neighbour_words), "kept": kept, "removed": removed}
    return format_word_list(words, neighbour_words), entries


def _choose_words(own: Counter[str], neighbours: list[Counter[str]]) -> tuple[list[str], list[str]]:
    """Return the words that are typical against every neighbour, and those that are typical of any of them."""
    first, *others = (_find_typical(own, other) for other in neighbours)
    shared = set(first).intersection(*others)
    theirs = dict.fromkeys(word for other in neighbours for word in _find_typical(other, own)[:_MOST_LISTED])
    return [word for word in first if word in shared][:_MOST_LISTED], list(theirs)


def _find_typical(counts: Counter[str], other: Counter[str]) -> list[str]:
    """Return the words that are nearly always of the first sample if both were as large, the commonest first."""
    scale = other.total() / counts.total()
    # That a word is missing from the other sample says little, unless it was to be expected there several times.
    least = _LEAST_COUNT / min(scale, 1)
    return [
        word
        for word, count in counts.most_common()
        if count >= least and word[0].isalpha() and count * scale >= _LEAST_SHARE * (count * scale + other[word])
    ]


def _measure_rejected(words: WordList, sample: WordSample) -> float:
    return sum(words.judge_text(passage) is not None for passage in sample.held_out) / len(sample.held_out)
