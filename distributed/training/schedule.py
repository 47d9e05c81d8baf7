"""The learning rate schedule. It is a function of the step alone, so a restart cannot shift it."""

import math

from llm_foundry.distributed.run_config import TrainingPhase
from llm_foundry.distributed.training_config import TrainingConfig


def get_lr_factor(
    step: int, total_steps: int, training: TrainingConfig, phase: TrainingPhase | None = None
) -> tuple[float, str]:
    """Return the share of the highest rate for a step, counted from 1, and the name of its part of the schedule."""
    if phase:
        return follow_schedule(step - phase.schedule.start, len(phase.schedule), training, phase.warmup_from)
    return follow_schedule(step - 1, total_steps, training)


def follow_schedule(done: int, total_steps: int, training: TrainingConfig, lowest: float = 0.0) -> tuple[float, str]:
    """As in transformers, the rate depends on the steps already done, so a warmup's first step has the `lowest`."""
    kind = training.lr_scheduler_type
    if done < training.warmup_steps:
        return lowest + (1 - lowest) * done / training.warmup_steps, "warmup"
    decay_start = training.warmup_steps
    if kind == "warmup_stable_decay":
        decay_steps = training.decay_steps or round(training.decay_ratio * total_steps)
        decay_start = max(decay_start, total_steps - decay_steps)
    if kind.startswith("constant") or done < decay_start or decay_start == total_steps:
        return 1.0, "stable"
    progress = (done - decay_start) / (total_steps - decay_start)
    if kind == "cosine":
        left = (1 + math.cos(math.pi * progress)) / 2
    elif kind == "warmup_stable_decay" and training.decay_type == "1-sqrt":
        left = 1 - math.sqrt(progress)
    else:
        left = 1 - progress
    return training.min_lr_rate + (1 - training.min_lr_rate) * left, "decay"
