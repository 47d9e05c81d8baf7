"""Checks that a file's ids are those of the tokenizer, and prints a sample of them.

Up to 16,384 tokens from its start are decoded and encoded again, and 98% of neighbouring pairs must return. That needs
about 200 tokens of text, and fails after BPE dropout.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from llm_foundry.data.tokenization.imports.chunks import CHUNK_TOKENS, Chunk, ImportOptions, SpecialIds
from llm_foundry.data.tokenization.stores.preview import mark_trained
from llm_foundry.shared.models.tokenizer import load_backend
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

_SAMPLE_TOKENS, _SHOWN_TOKENS = 1 << 14, 120
_EDGE = 4  # tokens at either end of a passage, which may be cut inside a word
_FEWEST_PAIRS = 200
_LEAST_AGREEMENT = 0.98  # a BPE returns all pairs of its own ids, but RoBERTa's also 97% of GPT-2's
_MOST_WITHOUT_EOS = 4 * CHUNK_TOKENS


@dataclass(frozen=True)
class TokenizerCheck:
    """Refuses a file that shows signs of another tokenizer."""

    path: Path
    backend: str
    special: SpecialIds
    options: ImportOptions

    def check_width(self, dtype: np.dtype[Any]) -> None:
        if np.iinfo(dtype).max < (size := self.special.base_vocab_size) - 1:
            self._refuse(f"its ids are {dtype.name}, too narrow for {size:,} tokens", "Or the file is cut short.")

    def check_chunks(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yield the chunks that have tokens, each once it has passed."""
        name, marker = ("BOS", self.special.bos) if self.options.boundaries == "bos" else ("EOS", self.special.eos)
        tokens, has_marker, size = 0, not self.options.eos, self.special.vocab_size
        agree: list[bool] = []
        for chunk in (chunk for chunk in chunks if len(chunk.ids)):
            if len(outside := chunk.ids[(chunk.ids < 0) | (chunk.ids >= size)]):
                self._refuse(
                    f"it has id {outside[0]}, and the tokenizer has {size:,} tokens", "Or the file is damaged."
                )
            if self.options.round_trip and tokens < _SAMPLE_TOKENS and len(agree) < _FEWEST_PAIRS:
                self._check_round_trip(chunk, agree)
            tokens, has_marker = tokens + len(chunk.ids), has_marker or bool((chunk.ids == marker).any())
            if tokens > _MOST_WITHOUT_EOS and not has_marker:
                break
            yield chunk
        if tokens and not has_marker:
            advice = "If another token ends its documents, give --eos-token-id, and if none does, --no-eos."
            self._refuse(f"{name} (id {marker}) never occurs in {tokens:,} tokens", advice)

    def _check_round_trip(self, chunk: Chunk, agree: list[bool]) -> None:
        """Add to `agree` whether each pair of ids returns. Another tokenizer's decode to a jumble, cut otherwise."""
        backend, ids = load_backend(self.backend), chunk.ids[:_SAMPLE_TOKENS]
        is_special = np.isin(ids, self.special.special)
        cuts = np.flatnonzero(chunk.starts[: len(ids)] | is_special | np.roll(is_special, 1))
        for passage in (part.tolist() for part in np.split(ids, cuts) if len(part) > 2 * _EDGE):
            again = set(pairwise(backend.encode(backend.decode(passage), add_special_tokens=False).ids))
            agree += [pair in again for pair in pairwise(passage[_EDGE:-_EDGE])]
        if len(agree) >= _FEWEST_PAIRS and (share := sum(agree) / len(agree)) < _LEAST_AGREEMENT:
            text = backend.decode(ids[:30].tolist())
            advice = "If that is its text, as after BPE dropout, give --no-round-trip."
            self._refuse(f"decoded and encoded again, {share:.1%} of a sample is the same. It starts {text!r}", advice)

    def _refuse(self, sign: str, advice: str) -> NoReturn:
        raise UserError(f"{self.path} does not seem to be made with this --tokenizer: {sign}. {advice}")


def show_documents(chunk: Chunk, backend: str, count: int) -> None:
    bounds = np.append(np.flatnonzero(chunk.starts), len(chunk.ids))[: count + 1]
    for number, (start, end) in enumerate(pairwise(bounds.tolist())):
        span = slice(start, min(end, start + _SHOWN_TOKENS))
        text = mark_trained(load_backend(backend), chunk.ids[span].tolist(), chunk.trained[span].tolist())
        log.info(f"Document {number}, {end - start:,} tokens: {text}{'…' * (end > span.stop)}")
