"""Published rules for a run's epochs, learning rate, batch and weight decay. docs/scaling.md has their sources.

Kim et al. publish no formula. Our two fits are within a factor of 2 of each of the 16 runs that they tuned, with 150M
to 1.4B parameters on 0.2 to 1.7 billion tokens of English. The schedule is Bergsma et al.'s: 10% warmup, then linear to
0.
"""

import math

# The bounds of the 16 runs that Kim et al. (2025, arXiv 2509.14786) tuned on repeated data.
MAX_EPOCHS = 64
MAX_REPETITION_FACTOR = 30
MIN_TIMESCALE_STEPS = 200


def count_training_flops(layers: int, width: int, seq_len: int, tokens: int) -> int:
    return (72 * layers * width**2 + 12 * layers * width * seq_len) * tokens


def suggest_rate_and_batch(layers: int, width: int, seq_len: int, tokens: int) -> tuple[float, int]:
    """DeepSeek LLM's fit (Bi et al., 2024), for dense models trained from scratch with AdamW."""
    compute = count_training_flops(layers, width, seq_len, tokens)
    return 0.3118 * compute**-0.125, 2 ** round(math.log2(0.292 * compute**0.3271))


def get_max_epochs(parameters: float, unique_tokens: float) -> float:
    """Return the epochs after which the held-out loss rises again: our fit to the runs of Kim et al."""
    return min(max(14 * math.sqrt(unique_tokens / parameters), 1), MAX_EPOCHS)


def get_repetition_factor(parameters: float, tokens: float, unique_tokens: float) -> float:
    """Return how many times more weight decay repeated tokens need than fresh ones: our fit to the same runs."""
    return min(1 + max(tokens / unique_tokens - 1, 0) * parameters / unique_tokens, MAX_REPETITION_FACTOR)


def suggest_timescale(parameters: float, tokens: float, unique_tokens: float, steps: int) -> float:
    """Return AdamW's timescale in steps, 1 / (rate x weight decay). Bergsma et al. (2025) fit it for fresh tokens."""
    fresh = 1.084 * math.pow(tokens / parameters, -0.527) * steps
    return max(fresh / get_repetition_factor(parameters, tokens, unique_tokens), MIN_TIMESCALE_STEPS)
