"""Batched decoding with transformers. Unlike in `generate`, each row has its own settings and leaves when it ends."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import LogitsProcessorList, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from llm_foundry.shared.serving.options import SamplingParams

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # by transformers' version and the model's family


@dataclass(eq=False)
class DecodingRow:
    """A prompt, and the tokens that have been sampled after it."""

    prompt: list[int]
    sampling: SamplingParams
    stop_ids: set[int]
    stop_strings: list[str]
    generated: list[int] = field(default_factory=list)
    finish_reason: str | None = None


@torch.inference_mode()
def decode_batch(model: Any, tokenizer: Any, rows: list[DecodingRow]) -> Iterator[DecodingRow]:
    """Complete the rows, and yield each as it ends."""
    # A batch is always padded: without a mask, grouped-query attention takes a CPU kernel that is four times slower.
    device, width = model.device, max(len(row.prompt) for row in rows) + (len(rows) > 1)
    gaps = [width - len(row.prompt) for row in rows]
    ids = torch.tensor([[0] * gap + row.prompt for gap, row in zip(gaps, rows, strict=True)], device=device)
    mask = (torch.arange(width) >= torch.tensor(gaps)[:, None]).long().to(device)
    generators = {row: torch.Generator(device).manual_seed(row.sampling.seed) for row in rows}
    accepted, cache = inspect.signature(model.forward).parameters, None
    cache_name = next((name for name in _CACHE_NAMES if name in accepted), _CACHE_NAMES[-1])
    while rows:
        positions = (mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        optional = {"position_ids": positions, "logits_to_keep": 1}
        inputs = {name: value for name, value in optional.items() if name in accepted} | {cache_name: cache}
        output = model(ids, attention_mask=mask, use_cache=True, **inputs)
        for row, logits in zip(rows, output.logits[:, -1:].float(), strict=True):
            row.generated.append(_sample_token(row, logits, generators[row]))
            row.finish_reason = _find_finish_reason(row, tokenizer)
        yield from (row for row in rows if row.finish_reason)
        cache, going = output[cache_name], [place for place, row in enumerate(rows) if not row.finish_reason]
        if 0 < len(going) < len(rows):
            cache.reorder_cache(torch.tensor(going, device=device))
        rows, mask = [rows[place] for place in going], torch.nn.functional.pad(mask[going], (0, 1), value=1)
        ids = torch.tensor([row.generated[-1:] for row in rows], device=device)


def _sample_token(row: DecodingRow, logits: Any, generator: torch.Generator) -> int:
    sampling = row.sampling
    seen: Any = torch.tensor([row.prompt + row.generated], device=logits.device)
    if sampling.repetition_penalty != 1:
        logits = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(seen, logits)
    if not sampling.temperature:
        return int(logits.argmax())
    cuts = LogitsProcessorList([TopKLogitsWarper(sampling.top_k)] if sampling.top_k else [])
    cuts += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
    # The Gumbel-max trick, under which the rounding of another batch seldom changes the choice.
    noise = torch.rand(logits.shape, generator=generator, device=logits.device).log_().neg_().log_()
    return int((cuts(seen, logits / sampling.temperature) - noise).argmax())


def _find_finish_reason(row: DecodingRow, tokenizer: Any) -> str | None:
    if row.generated[-1] in row.stop_ids:
        return "stop"
    # No token is shorter than a byte.
    if any(stop in tokenizer.decode(row.generated[-len(stop.encode()) - 1 :]) for stop in row.stop_strings):
        return "stop"
    return "length" if len(row.generated) >= row.sampling.max_new_tokens else None
