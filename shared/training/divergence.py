"""Divergence detection: tells from a run's losses that it has diverged, and names the last checkpoint before that.

    divergence = Divergence(**record.get("divergence", {}))  # a checkpoint stores asdict(divergence)
    divergence.observe(step, loss)                           # the same number on every rank
    divergence.find_last_good(saved_steps)                   # rotation must spare this checkpoint
    if divergence.diverged: ...                              # after the last step, fail

A loss is too high if it exceeds the best smoothed loss by a margin, plus an allowance for the run's own noise. A few
such losses in a row mean that the run has diverged, and as many normal ones that it has recovered. Most spikes do
recover, so a trainer should go on, and judge the run by how it ends.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

MAX_LOSS_RISE = 1.0
"""The usual margin. For a negative log-likelihood, it is 2.7 times the perplexity."""

PATIENCE_STEPS = 3
_LOSS_MEMORY, _NOISE_MEMORY = 10, 100  # in observations
_NOISE_WIDTH = 6  # about 3.4 standard deviations, for Gaussian noise


@dataclass
class DivergenceDetector:
    """The detector's running statistics, which a checkpoint stores."""

    count: int = 0
    """Losses observed on the present data."""
    previous: float = 0.0
    smoothed: float = 0.0
    best: float = 0.0
    """The lowest smoothed loss."""
    noise: float = 0.0
    """The mean fall from one loss to the next. Rises are left out, or a slow divergence would pass as noise."""
    streak: int = 0
    """Losses in a row that contradict `diverged`."""
    diverged: bool = False
    good_step: int = 0
    """The latest step whose loss was close to the best."""

    def observe(self, step: int, loss: float, margin: float = MAX_LOSS_RISE) -> None:
        """Take a step's training loss, or any figure that should fall, with `margin` in its units."""
        if not math.isfinite(loss):  # trainers skip such a step, or stop
            return
        allowance = _NOISE_WIDTH * self.noise
        rise = loss - self.best - allowance if self.count else 0.0
        too_high = rise > margin
        self.streak = self.streak + 1 if too_high != self.diverged else 0
        if self.streak == PATIENCE_STEPS:
            self.diverged, self.streak = too_high, 0
        if not self.diverged:
            if rise <= margin / 4:
                self.good_step = step
            self._learn(loss, margin, largest_fall=0.0 if too_high else allowance + margin)
        self.previous = loss

    def _learn(self, loss: float, margin: float, largest_fall: float) -> None:
        fall = min(max(self.previous - loss, 0.0), largest_fall) if self.count else 0.0
        self.count += 1
        self.noise += (fall - self.noise) / min(self.count, _NOISE_MEMORY)
        self.smoothed += (loss - self.smoothed) / min(self.count, _LOSS_MEMORY)
        level = self.smoothed + 3 * margin / self.count  # the first few batches may just have been easy
        self.best = level if self.count == 1 else min(self.best, level)

    def reset_baseline(self) -> None:
        """Stop comparing with earlier losses, since the data or the objective changes. That excuses no divergence."""
        if not self.diverged:
            self.count = self.streak = 0

    def find_last_good(self, saved_steps: Iterable[int]) -> int | None:
        """Return the latest of these checkpoints that is known to be good.

        A step's loss is computed before its update, so only a later step's loss vouches for a checkpoint.
        """
        return max((step for step in saved_steps if step < self.good_step), default=None)

    def describe(self) -> str:
        return f"The loss has diverged after step {self.good_step}: it is {self.previous:.4g}, up from {self.best:.4g}."
