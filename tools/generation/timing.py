"""Timing of a model's generation with transformers.

Each figure is the median of three calls of `generate` after a warm-up, with exactly --max-new-tokens in each row.
`later_token_seconds` is for each token after the first, and `tokens_per_second` is the whole batch's over the whole
call. A batch that exceeds the GPU's memory is marked, and the other results are kept.
"""

import statistics
import time
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.generation import BaseStreamer

REPEATS = 3


class _Clock(BaseStreamer):
    """Notes when the prompt and then each step's tokens reach the host, which has waited for the device by then."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is buffered."""


def time_batch(model: Any, prompts: list[list[int]], size: int, new_tokens: int, pad: int) -> dict[str, Any]:
    """Time greedy decoding of `size` rows. No token ends a row, so each gets exactly `new_tokens`."""
    rows = [prompts[row % len(prompts)] for row in range(size)]
    width = max(map(len, prompts))  # the same at every size, so that they compare
    ids = torch.tensor([[pad] * (width - len(row)) + row for row in rows], device=model.device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=model.device)
    settings = GenerationConfig(max_new_tokens=new_tokens, pad_token_id=pad, eos_token_id=[], use_cache=True)
    figures: dict[str, Any] = {"batch_size": size, "prompt_tokens": width}
    runs = []
    for _ in range(1 + REPEATS):  # the first warms up
        clock, started = _Clock(), time.perf_counter()
        try:
            model.generate(ids, attention_mask=mask, generation_config=settings, streamer=clock)
        except torch.OutOfMemoryError:
            return figures | {"out_of_memory": True}
        runs.append([moment - started for moment in clock.times[1:]])
    first, last = (statistics.median(run[place] for run in runs[1:]) for place in (0, -1))
    steps = len(runs[-1])
    return figures | {
        "new_tokens": steps,
        "first_token_seconds": first,
        "later_token_seconds": (last - first) / (steps - 1) if steps > 1 else None,
        "tokens_per_second": size * steps / last,
    }
