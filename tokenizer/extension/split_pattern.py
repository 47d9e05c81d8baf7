"""Split patterns that cut words at their combining marks, as GPT-2's does in Hindi, and their repair."""

from collections import Counter
from typing import Any

import regex

from llm_foundry.shared.models.tokenizer import GPT2_PATTERN, QWEN2_PATTERN, QWEN35_PATTERN, describe_split
from llm_foundry.shared.utils.logs import log
from llm_foundry.tokenizer.extension.vocabulary import BpeVocabulary

MAX_CUT_SHARE = 0.05
_LETTERS_AND_MARKS = r"\p{L}[\p{L}\p{M}\x{200C}\x{200D}]*"  # starts with a letter, since emoji have marks too
_WORD, _MARK = regex.compile(r"\p{L}[\p{L}\p{M}]*"), regex.compile(r"\p{M}")


def check_split_pattern(vocabulary: BpeVocabulary, texts: list[str], repair: bool) -> dict[str, Any]:
    """Say if the pattern cuts these texts' words, and repair it in place if asked to. Returns the manifest's entry."""
    share, old = _measure_cut_words(vocabulary.build_rules(), texts), vocabulary.spec["pre_tokenizer"]
    result = {"words_cut_percent": round(100 * share, 1), "repaired": False}
    if share <= MAX_CUT_SHARE:
        return result
    fault = f"The split pattern cuts {share:.0%} of the words at a vowel sign or another mark."
    steps = _repair(old)
    vocabulary.spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    is_repairable = _measure_cut_words(vocabulary.build_rules(), texts) <= MAX_CUT_SHARE
    if any(step.get("pattern") == {"Regex": QWEN35_PATTERN} for step in steps):
        export = "The repaired pattern is Qwen3.5's, which llama.cpp knows."
    else:
        export = "llama.cpp does not know the repaired pattern, so a model with it cannot be exported to GGUF."
    if repair and is_repairable:
        log.warning(f"{fault} It is now repaired. {export}")
        return result | {"repaired": True}
    vocabulary.spec["pre_tokenizer"] = old
    advice = f"--repair-split keeps them whole. {export}" if is_repairable else "This pattern has no known repair."
    log.warning(f"{fault} No token can span such a cut. {advice}")
    return result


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
