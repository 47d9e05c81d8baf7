"""Split patterns that cut words at their combining marks, as GPT-2's does in Hindi, and their repair.

Of the repaired patterns, llama.cpp knows only Qwen2's, which is Qwen3.5's. None of its others can stand in: Qwen3.5's
splits SmolLM2's indented code and Llama 3's numbers otherwise. DeepSeek-V3's is close to Llama 3's, but loses the 588
tokens that no merge makes, and llama.cpp b9222 splits a tilde differently by it than transformers does.
"""

from collections import Counter
from collections.abc import Callable
from copy import copy
from typing import Any

import regex

from llm_foundry.shared.models.tokenizer import GPT2_PATTERN, QWEN2_PATTERN, QWEN35_PATTERN, describe_split
from llm_foundry.tokenizer.extension.vocabulary import BpeVocabulary

MAX_CUT_SHARE = 0.05
_LETTERS_AND_MARKS = r"\p{L}[\p{L}\p{M}\x{200C}\x{200D}]*"  # starts with a letter, since emoji have marks too
_WORD, _MARK = regex.compile(r"\p{L}[\p{L}\p{M}]*"), regex.compile(r"\p{M}")


def choose_split_pattern(
    vocabulary: BpeVocabulary, texts: list[str], repair: str, describe_savings: Callable[[BpeVocabulary], str]
) -> tuple[BpeVocabulary, dict[str, Any]]:
    """Return the vocabulary to extend, and the manifest's entry. That has a `note` if the pattern cuts these words."""
    share = _measure_cut_words(vocabulary.build_rules(), texts)
    entry: dict[str, Any] = {"words_cut_percent": round(100 * share, 1), "repaired": False}
    if share <= MAX_CUT_SHARE:
        return vocabulary, entry
    fault = (
        f"The split pattern cuts {share:.0%} of the words at a mark, such as a vowel sign, and no token spans a cut."
    )
    steps, repaired = _repair(vocabulary.spec["pre_tokenizer"]), copy(vocabulary)
    repaired.spec = vocabulary.spec | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    if _measure_cut_words(repaired.build_rules(), texts) > MAX_CUT_SHARE:
        return vocabulary, entry | {"note": f"{fault} This pattern has no known repair."}
    if is_exportable := describe_split(QWEN35_PATTERN) in steps:
        export = "llama.cpp knows the repaired pattern, but Ollama 0.24 does not."
    else:
        export = "llama.cpp does not know the repaired pattern, so a model with it cannot be exported to GGUF."
    if repair == "always" or (repair == "auto" and is_exportable):
        return repaired, entry | {"repaired": True, "note": f"{fault} It is now repaired. {export}"}
    offer = f"With --repair-split always, {describe_savings(repaired)}."
    return vocabulary, entry | {"note": f"{fault} It is left as it is. {offer} {export}"}


def _measure_cut_words(backend: Any, texts: list[str]) -> float:
    """Return the share of words that are split into more pieces than they would be without their marks."""
    if backend.pre_tokenizer is None:
        return 0.0
    split = backend.pre_tokenizer.pre_tokenize_str
    normalize = backend.normalizer.normalize_str if backend.normalizer else str
    words = Counter(word for text in texts for word in _WORD.findall(normalize(text)))
    cut = (word for word in filter(_MARK.search, words) if len(split(word)) > len(split(_MARK.sub("", word))))
    return sum(words[word] for word in cut) / max(words.total(), 1)


def _repair(step: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a pre-tokenizer's steps, changed so that a run of letters goes on through marks and joiners."""
    if step["type"] == "Sequence":
        return [repaired for each in step["pretokenizers"] for repaired in _repair(each)]
    # Behind a Split, add_prefix_space would put a space before every piece.
    if step["type"] == "ByteLevel" and step["use_regex"] and not step["add_prefix_space"]:
        return [*_repair(describe_split(GPT2_PATTERN)), step | {"use_regex": False}]
    if step["type"] == "Split" and (pattern := step["pattern"].get("Regex")):
        repaired = QWEN35_PATTERN if pattern == QWEN2_PATTERN else pattern.replace(r"\p{L}+", _LETTERS_AND_MARKS)
        return [step | {"pattern": {"Regex": repaired}}]
    return [step]
