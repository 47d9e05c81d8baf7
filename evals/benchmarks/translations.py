"""A user's translations as a task, scored by chrF.

The reply's first line is scored by sacrebleu's chrF, from 0 to 100, over the whole file. It may take as many tokens as
the longest reference has bytes, and a quarter more, up to 512.
"""

from typing import Any

_SHOTS = 5  # the prompt names no language, so its examples say what is wanted
_MOST_TOKENS = 512

Item = dict[str, Any]


def build_translation_config(items: list[Item]) -> dict[str, Any]:
    longest = max(len(item["answer"].encode()) for item in items)  # a token has at least one byte
    return {
        "output_type": "generate_until",
        "doc_to_text": _format_source,
        "num_fewshot": min(_SHOTS, len(items) - 1),
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": min(longest + longest // 4 + 8, _MOST_TOKENS)},
        "process_results": _pair_with_reference,
        "metric_list": [{"metric": "chrf", "aggregation": _corpus_chrf, "higher_is_better": True}],
    }


def _format_source(item: Item) -> str:
    return f"{item['question']} ="


def _pair_with_reference(item: Item, replies: list[str]) -> dict[str, Any]:
    return {"chrf": (item["answer"], replies[0].strip())}


def _corpus_chrf(pairs: list[tuple[str, str]]) -> float:
    """The harness's own would be called again for each resample, which takes minutes."""
    from sacrebleu import corpus_chrf

    references, replies = zip(*pairs, strict=True)
    return float(corpus_chrf(replies, [references]).score)
