"""Validation during post-training, with metrics that depend neither on the batch size nor on the number of ranks.

Trainer and TRL average the batches' means, and fill the ranks' last batch with examples that they have seen already.
Here each example counts once, and each batch's figure is weighted by the examples or tokens that it is a mean of.

SFT's metrics, entropies and token accuracies are means over tokens, and the others over pairs or completions.
`eval_loss` has no balance loss in it, and a mixture's weights do not apply to it. GRPO's metrics vary from run to run,
since its completions are sampled. DPO with the loss `sft` or `aot` evaluates one pair at a time.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from llm_foundry.shared.training.world import World

_EXTREME = re.compile(r"(?:\b|_)(min|max)(?:\b|_)")
_DEVIATION = re.compile(r"(reward)_std|(rewards/.*/)std")


def iter_eval_batches(count: int, size: int, world: World) -> Iterator[tuple[range, float]]:
    """Yield this rank's examples, and how much they count.

    TRL's figures are collectives, which need batches of one size on all ranks. So all ranks take the same last ones.
    """
    divided = count - count % (size * world.size)
    for start in range(world.rank * size, divided, size * world.size):
        yield range(start, start + size), 1.0
    for start in range(divided, count, size):
        yield range(start, min(start + size, count)), 1 / world.size


@dataclass
class EvalMetrics:
    """Collects the validation batches' metrics, and averages them over all ranks."""

    found: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    """Each batch's value and weight. A standard deviation is kept as the mean of the squares."""

    def add(self, figures: dict[str, float], weights: dict[str, float], share: float) -> None:
        """Add a batch. `weights` has what each metric is a mean of, and the default number under "examples"."""
        for name, value in figures.items():
            weight = weights.get(_get_mean_name(name) or name, weights["examples"])
            if mean := _get_mean_name(name):
                value = figures[mean] ** 2 + (value**2 * (weight - 1) / weight if weight > 1 else 0.0)
            self.found[name] += [(value, weight * share)] if weight else []

    def reduce(self, world: World) -> dict[str, float | None]:
        """Return the figures of all ranks' batches. One that no example has is None."""
        ranks = world.all_gather(dict(self.found))
        totals = {name: _reduce(name, [each for rank in ranks for each in rank.get(name, ())]) for name in self.found}
        for name, squares in totals.items():
            if squares is not None and (mean := totals.get(_get_mean_name(name))) is not None:
                totals[name] = math.sqrt(max(squares - mean**2, 0.0))
        return totals


def _get_mean_name(name: str) -> str:
    """Return the name of the mean that belongs to a standard deviation, and "" for any other figure."""
    match = _DEVIATION.fullmatch(name)
    return (match[1] or f"{match[2]}mean") if match else ""


def _reduce(name: str, found: list[tuple[float, float]]) -> float | None:
    if not found:
        return None
    if not name.startswith(("rewards/", "loss/")) and (extreme := _EXTREME.search(name)):  # users name these
        return (min if extreme[1] == "min" else max)(value for value, _ in found)
    return sum(value * weight for value, weight in found) / sum(weight for _, weight in found)
