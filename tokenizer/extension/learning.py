"""Continued BPE (arXiv 2512.03989): the tokens that a tokenizer would learn next, on text in a new language.

New merges rank behind all old ones, and each makes a token that did not exist. So a text is first split as before, and
only then are its tokens joined. That is why every new token is reachable.

No new token changes the chat template's own words, consists only of ASCII digits, punctuation and spaces, or is more
than half as frequent in --replay as in --input. Frequent characters that a SentencePiece vocabulary lacks become
tokens. So do all bytes of UTF-8 that a byte-level one would drop, such as eight in SmolLM2's. Both count towards --add.
"""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import regex
from transformers.convert_slow_tokenizer import bytes_to_unicode

from llm_foundry.shared.utils.batching import batch_by_size
from llm_foundry.tokenizer.extension.merges import BOUNDARY, Array, learn_merges
from llm_foundry.tokenizer.extension.vocabulary import BpeVocabulary, NewToken

MAX_REPLAY_RATIO = 0.5
"""A token is left out if its rate in the old languages is more than this share of its rate in the new one."""
_UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]
# SentencePiece has no split pattern. Its trainer keeps words, punctuation and digits apart, and so does this.
_PIECE = regex.compile(r"▁?(?:[\p{L}\p{M}\u200c\u200d]{1,32}|[^\s▁\p{L}\p{M}\p{N}]{1,32})")
_MAX_BYTES = 96


class TokenLearner:
    """Learns tokens from the word counts of the new language, of the old ones, and of the chat template."""

    def __init__(self, vocabulary: BpeVocabulary, words: Sequence[Counter[str]], min_frequency: int) -> None:
        self._vocabulary, self._min_frequency = vocabulary, min_frequency
        missing = self._find_missing(words[0])
        backend = vocabulary.build([NewToken(character, 0) for character in missing])
        self._tokens = {number: token for token, number in backend.get_vocab().items()}
        self._symbols, self._weights = _encode_words(backend, words)
        self._totals = self._weights.sum(axis=0, where=self._symbols[:, None] != BOUNDARY, dtype=np.int64)
        size = vocabulary.size + len(missing)
        counts = np.stack([np.bincount(self._symbols + 1, each, size + 1)[1:] for each in self._weights.T], axis=1)
        self.used_ids = set(np.flatnonzero(counts.any(axis=1)).tolist())
        self._first_id = size
        self._characters = [
            NewToken(character, int(found[0]))
            for character, found in zip(missing, counts[vocabulary.size :], strict=True)
            if vocabulary.is_byte_level or (found[0] >= min_frequency and self._spares_old_text(found))
        ]
        barred = (set(missing) - {token.text for token in self._characters}) | vocabulary.reserved
        barred_ids = [number for number, token in self._tokens.items() if token in barred]
        self._symbols[np.isin(self._symbols, barred_ids)] = BOUNDARY

    def learn(self, count: int) -> list[NewToken]:
        """Return up to `count` tokens, those that save most first. Any start of the list is a valid extension."""
        if self._vocabulary.is_byte_level:  # missing bytes come first, since encoding would drop them
            return list(islice(chain(self._characters, self._merge()), count))

        def rank(token: NewToken) -> int:  # a character saves at least as much as any merge that holds it
            return -token.frequency * (1 if token.merge else len(token.text.encode()) - 1)

        return list(islice(heapq.merge(sorted(self._characters, key=rank), self._merge(), key=rank), count))

    def _find_missing(self, words: Counter[str]) -> list[str]:
        """Return the bytes, or else the text's characters, that have no token."""
        if self._vocabulary.is_byte_level:
            alphabet = set(map(bytes_to_unicode().get, _UTF8_BYTES))
        else:
            text, normalizer = " ".join(set(chain.from_iterable(words))), self._vocabulary.build_rules().normalizer
            text = normalizer.normalize_str(text) if normalizer else text
            alphabet = {character for character in text if not character.isascii()}
        return sorted(alphabet - self._vocabulary.ids.keys())

    def _merge(self) -> Iterator[NewToken]:
        tokens, vocabulary = self._tokens, self._vocabulary
        known = set(tokens.values())

        def accept(left: int, right: int, counts: Array) -> bool:
            text = tokens[left] + tokens[right]
            fits = len(text) <= _MAX_BYTES if vocabulary.is_byte_level else bool(_PIECE.fullmatch(text))
            is_wanted = fits and text not in known and not vocabulary.is_language_neutral(text)
            return is_wanted and self._spares_old_text(counts)

        merges = learn_merges(self._symbols, self._weights, self._first_id, self._min_frequency, accept)
        for number, (left, right, frequency) in enumerate(merges, self._first_id):
            tokens[number] = tokens[left] + tokens[right]
            known.add(tokens[number])
            yield NewToken(tokens[number], frequency, (tokens[left], tokens[right]))

    def _spares_old_text(self, counts: Array) -> bool:
        new_rate, old_rate, template_rate = counts / np.maximum(self._totals, 1)
        return bool(not template_rate and old_rate <= MAX_REPLAY_RATIO * new_rate)


def _encode_words(backend: Any, words: Sequence[Counter[str]]) -> tuple[Array, Array]:
    """Return the ids of all distinct words, with a boundary wherever the tokenizer splits, and their counts."""
    prepends_space = backend.normalizer is not None and backend.normalizer.normalize_str("a") == "▁a"
    symbols, weights = [np.array([BOUNDARY], np.int32)], [np.zeros((1, len(words)), np.int32)]
    for column, counted in enumerate(words):
        for batch in batch_by_size(counted, len, 1 << 18):
            texts = [word.removeprefix(" ") for word in batch] if prepends_space else batch
            encodings = backend.encode_batch(texts, add_special_tokens=False)
            ids = np.fromiter(chain.from_iterable(each.ids for each in encodings), np.int32)
            pieces = np.fromiter(chain.from_iterable(each.word_ids for each in encodings), np.int32)
            owners = np.repeat(np.arange(len(batch)), [len(each) for each in encodings])
            ends = np.flatnonzero(np.diff(pieces, append=-1) | np.diff(owners, append=-1)) + 1
            symbols.append(np.insert(ids, ends, BOUNDARY))
            weights.append(np.zeros((len(symbols[-1]), len(words)), np.int32))
            weights[-1][:, column] = np.insert(np.array([counted[word] for word in batch])[owners], ends, 0)
    return np.concatenate(symbols), np.concatenate(weights)
