"""Comparing a GGUF file in llama.cpp with its model in transformers.

The ids of all texts, and of three chats through llama.cpp's own Jinja, must be equal, and each stop token must end a
reply. In float32, on passages of up to 1,024 tokens, no logit may be off by more than 0.01 at 95% of the tokens. A
quantised file's bits per byte must be finite, and a rise above 5% gets a warning.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError

from llm_foundry.shared.inputs.conversations import count_common_prefix
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.tools.gguf_export.llama_cpp import LlamaCpp, Post
from llm_foundry.tools.gguf_export.texts import CHATS
from llm_foundry.tools.gguf_export.vocabulary import GgufVocabulary

LOGIT_TOLERANCE = 0.01
_SHARE_WITHIN_TOLERANCE = 0.95  # not all, since rounding can send a token to another expert


def compare_ids(post: Post, vocabulary: GgufVocabulary, texts: dict[str, str]) -> int:
    """Refuse a tokenizer that gives any text other ids. Returns the number of tokens."""
    tokens, faults = 0, []
    for name, text in texts.items():
        ours = vocabulary.backend.encode(text, add_special_tokens=False).ids
        theirs = post("/tokenize", {"content": text})["tokens"]
        tokens += len(ours)
        if ours != theirs:
            faults.append(f"{name}: {_describe_difference(vocabulary, ours, theirs)}")
    if faults:
        raise vocabulary.make_error(f"{len(faults):,} of {len(texts):,} texts get other ids, such as {faults[0]}.")
    return tokens


def compare_chats(post: Post, vocabulary: GgufVocabulary) -> None:
    """llama.cpp has a Jinja of its own, and its own rules for BOS."""
    for messages in CHATS if vocabulary.template else ():
        try:
            ours = vocabulary.tokenizer.encode(vocabulary.render(messages), add_special_tokens=False)
        except TemplateError:  # as for a system turn
            continue
        prompt = post("/apply-template", {"messages": messages})["prompt"]
        if ours != (theirs := post("/tokenize", {"content": prompt, "add_special": True})["tokens"]):
            raise vocabulary.make_error(f"A chat gets other ids: {_describe_difference(vocabulary, ours, theirs)}.")


def _describe_difference(vocabulary: GgufVocabulary, ours: list[int], theirs: list[int]) -> str:
    start = count_common_prefix(ours, theirs)
    here, there = ([vocabulary.backend.decode([n], False) for n in ids[start : start + 4]] for ids in (ours, theirs))
    return f"at token {start:,}, transformers has {here} and llama.cpp {there}"


def check_stops(post: Post, vocabulary: GgufVocabulary) -> None:
    for number in vocabulary.stop_ids:
        forced = {"prompt": "a", "n_predict": 2, "temperature": 0, "logit_bias": [[number, 1e6]]}
        if post("/completion", forced)["stop_type"] != "eos":
            raise UserError(
                f"llama.cpp would not stop at {vocabulary.backend.id_to_token(number)}, since GGUF has room for three "
                "stop tokens. Put those that the model uses first in eos_token_id of its generation_config.json."
            )


@dataclass(frozen=True)
class LogitComparison:
    """Scores the same passages with a model in transformers and with GGUF files in llama.cpp."""

    llama: LlamaCpp
    vocabulary: GgufVocabulary
    passages: list[str]
    context: int
    scratch: Path

    @torch.no_grad()
    def measure(self, model: Any, files: dict[str, Path]) -> dict[str, dict[str, float]]:
        """Return the figures of transformers and of each file. Refuses the file `F32` if it has other logits."""
        sums = {name: {"nats": 0.0, "same": 0.0} for name in ("transformers", *files)}
        gaps, size = [], 0
        for text in self.passages:
            found = {
                name: self.llama.compute_logits(path, text, self.context, self.scratch) for name, path in files.items()
            }
            ids, exact = found["F32"]
            expected = model(ids[None], use_cache=False).logits[0]
            gaps.append((exact - expected).abs().amax(-1))
            size += len(text.encode()) - len(self.vocabulary.backend.decode(ids[:1].tolist()).encode())  # unpredicted
            for name, (_, logits) in {"transformers": (ids, expected), **found}.items():
                nats = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum").item()
                sums[name]["nats"] += nats
                sums[name]["same"] += int((logits.argmax(-1) == expected.argmax(-1)).sum())
        gap = torch.cat(gaps)
        if not gap.quantile(_SHARE_WITHIN_TOLERANCE) <= LOGIT_TOLERANCE:
            raise UserError(
                f"In float32, llama.cpp's logits differ from transformers' by up to {gap.max():.3g}. "
                "The model has a setting that llama.cpp lacks, or weights that are not finite."
            )
        figures = {
            name: {"bits_per_byte": own["nats"] / math.log(2) / max(size, 1), "same_top_token": own["same"] / len(gap)}
            for name, own in sums.items()
        }
        figures["F32"] |= {"largest_logit_difference": gap.max().item(), "tokens": len(gap)}
        return figures
