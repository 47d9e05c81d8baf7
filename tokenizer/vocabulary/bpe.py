"""Byte-level BPE, trained by tokenizers.

Text is not normalised, and all 256 bytes have tokens. Merges stay within a word, a digit, or a run of punctuation or
white space. A word takes one space before it, and under Qwen3.5's pattern one sign instead.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from llm_foundry.shared.models.tokenizer import KEEP_JOINERS_PATTERN, QWEN35_PATTERN
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.tokenizer.vocabulary.options import SPECIAL_TOKENS, TokenizerOptions

_PATTERNS = {"qwen35": QWEN35_PATTERN, "keep-joiners": KEEP_JOINERS_PATTERN}


@dataclass(frozen=True)
class BpeOptions:
    """Settings that only the byte-level BPE has."""

    split_pattern: str = "keep-joiners"
    """Not the flag's default: a fingerprint without this setting means this pattern."""


def train_bpe(kind: BpeOptions, texts: Iterator[str], options: TokenizerOptions, folder: OutputDir) -> Any:
    tokenizer = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(_PATTERNS[kind.split_pattern]), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=options.vocab_size,
        special_tokens=[*SPECIAL_TOKENS, *options.list_added_tokens()],  # the only way to have the trainer count them
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),  # or bytes that the text lacks are dropped
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    spec = json.loads(tokenizer.to_str())
    for token in spec["added_tokens"]:
        token["special"] = token["content"] in SPECIAL_TOKENS
    return Tokenizer.from_str(json.dumps(spec))
