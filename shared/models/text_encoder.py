"""Encoding text in bulk: with fastokens for the tokenizers whose ids it is known to match, else with tokenizers.

A sample of each unit of work goes through both. Where they differ, the unit is done again with tokenizers alone.
"""

import functools
import json
import os
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from llm_foundry.shared.models.tokenizer import (
    KEEP_JOINERS_PATTERN,
    LLAMA3_PATTERN,
    QWEN2_PATTERN,
    QWEN35_PATTERN,
    describe_split,
    load_backend,
)
from llm_foundry.shared.utils.logs import log

T = TypeVar("T")
Ids = NDArray[np.uint32]

SWITCH = "LLM_FOUNDRY_FAST_ENCODING"
_FIRST_CHARS, _SAMPLED_SHARE = 1 << 15, 1 / 256  # tokenizers is 30 times slower, so this share costs a tenth more

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = [rf"[^\r\n\p{{L}}\p{{N}}]?{word}" for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")]
_NO_WORD = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = "|".join([*_WORDS, r"\p{N}", _NO_WORD])
_O200K = "|".join([*(f"{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for word in _WORDS), r"\p{N}{1,3}", _NO_WORD])
# fastokens cannot compile a large class 256 times over, but it counts the repeats of a group. Its \s takes U+180E too.
_KEEP_JOINERS = re.sub(r"(\[[^]]*\\p[^]]*\])(?=\{)", r"(?>\1)", KEEP_JOINERS_PATTERN)
_KEEP_JOINERS = _KEEP_JOINERS.replace(r"\s", r"\p{White_Space}").replace(r"\S", r"\P{White_Space}")

FAST_PATTERNS = {pattern: pattern for pattern in (QWEN35_PATTERN, QWEN2_PATTERN, LLAMA3_PATTERN, _TEKKEN, _O200K)}
FAST_PATTERNS[KEEP_JOINERS_PATTERN] = _KEEP_JOINERS
"""The split patterns that tests/test_text_encoder.py fuzzes, each with the spelling that fastokens is given."""


class IdsDiffer(Exception):
    """fastokens gave a sampled text other ids than tokenizers does."""


class TextEncoder:
    """Turns texts into the ids of tokenizers. None are added around a text, and a typed special token stays text."""

    sample_chars: float = _FIRST_CHARS
    """How many characters are still to be compared, in this process."""

    def __init__(self, serialised: str) -> None:
        self._backend, self.fast = load_backend(serialised), load_fast_backend(serialised)

    def encode(self, texts: list[str]) -> list[Ids]:
        """Raises `IdsDiffer`, so call it under `redo_if_ids_differ`, as every executor does."""
        if self.fast is None or os.environ.get(SWITCH) == "0":
            return self._encode_plainly(texts)
        if (encoded := self._try_fast(texts)) is None:
            return [self.encode([text])[0] for text in texts] if len(texts) > 1 else self._encode_plainly(texts)
        self._compare_sample(texts, encoded)
        return encoded

    def _try_fast(self, texts: list[str]) -> list[Ids] | None:
        if any("ſ" in text and "'ſ" in text for text in texts):  # only in tokenizers does (?i:'s) match the long s
            return None
        try:
            flat, bounds = self.fast.encode_batch_flat(texts, split_special_tokens=True)
        except ValueError:  # as for a byte that the vocabulary lacks, which tokenizers passes over
            return None
        ids = np.frombuffer(flat, "<u4")
        return [ids[start:end] for start, end in pairwise(np.frombuffer(bounds, "<u8").tolist())]

    def _encode_plainly(self, texts: list[str]) -> list[Ids]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def _compare_sample(self, texts: list[str], encoded: list[Ids]) -> None:
        for text, ids in zip(texts, encoded, strict=True):
            if TextEncoder.sample_chars <= 0:
                break
            TextEncoder.sample_chars -= len(text)
            if not np.array_equal(ids, self._encode_plainly([text])[0]):
                raise IdsDiffer
        TextEncoder.sample_chars += _SAMPLED_SHARE * sum(map(len, texts))


get_text_encoder = functools.lru_cache(maxsize=1)(TextEncoder)


def redo_if_ids_differ(do_unit: Callable[[], T]) -> T:
    """Do a unit of work, with a sample of its own."""
    TextEncoder.sample_chars = _FIRST_CHARS
    try:
        return do_unit()
    except IdsDiffer:
        log.warning(
            "fastokens and tokenizers gave a text different ids, so this unit is done again with tokenizers. "
            f"Other units were only sampled: to be sure of them, start again with {SWITCH}=0."
        )
        os.environ[SWITCH] = "0"  # which the processes that this one starts inherit
        return do_unit()


def load_fast_backend(serialised: str) -> Any:
    """Return the tokenizer in fastokens, or None unless it is a byte-level BPE of a kind that the tests fuzz."""
    import fastokens

    spec = json.loads(serialised)
    model, splitter = spec["model"], spec["pre_tokenizer"] or {"type": None}
    *before, last = splitter.get("pretokenizers") or [splitter]
    extras = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
    if model["type"] != "BPE" or any(map(model.get, extras)) or last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return None
    if spec["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        return None
    if any(token["single_word"] for token in spec["added_tokens"]):
        return None
    if last["use_regex"]:  # GPT-2's pattern
        if before not in ([], [{"type": "Digits", "individual_digits": True}]):
            return None
    elif before in ([describe_split(pattern)] for pattern in FAST_PATTERNS):
        before[0] |= describe_split(FAST_PATTERNS[before[0]["pattern"]["Regex"]])
    else:
        return None
    try:
        return fastokens.Tokenizer.from_json_str(json.dumps(spec | {"post_processor": None, "decoder": None}))
    except ValueError:
        return None
