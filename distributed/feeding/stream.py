"""The order of training rows, as a function of the step.

Each source is an endless sequence of rows, shuffled anew for every epoch. A mixture merges these sequences
at fixed rates. Nothing here knows about ranks or accumulation, and any step is found without replaying
those before it.
"""

import heapq
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from llm_foundry.shared.seeds import derive_seed, permute


@dataclass(frozen=True)
class Stream:
    """The rows of the steps from `first_step` on. A run that changes its data or batch starts a new one."""

    first_step: int
    batch_rows: int
    seed: int
    names: list[str]
    """Each source's identity, which seeds its shuffles."""
    sizes: list[int]
    rates: list[int]
    """Rows are drawn from the sources in this proportion."""
    used: list[int]
    """Rows that each source gave before this stream."""
    skipped: list[list[int]] = field(default_factory=list)
    """Sorted, separate [start, stop) ranges of batches that no step takes. Batches count from 0."""

    def batch(self, step: int) -> list[tuple[int, int]]:
        """Return a step's global batch, as (source, row) pairs."""
        number = self._batch_number(step)
        ranges = enumerate(zip(self._given(number), self._given(number + 1), strict=True))
        return [(source, row) for source, (start, stop) in ranges for row in self._rows(source, start, stop)]

    def rows_before(self, step: int) -> list[int]:
        """Return how many rows each source has given, or passed over, when `step` begins."""
        return self._given(self._batch_number(step))

    def skipping(self, steps: range) -> "Stream":
        """Return this stream without the batches that `steps` now take."""
        merged: list[list[int]] = []
        for start, stop in sorted([*self.skipped, [self._batch_number(steps[0]), self._batch_number(steps[-1]) + 1]]):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        return replace(self, skipped=merged)

    def _batch_number(self, step: int) -> int:
        number = step - self.first_step
        for start, stop in self.skipped:
            number += stop - start if number >= start else 0
        return number

    def _given(self, batches: int) -> list[int]:
        drawn = self._drawn(batches * self.batch_rows)
        return [before + count for before, count in zip(self.used, drawn, strict=True)]

    def _drawn(self, total: int) -> list[int]:
        """Share out `total` rows. Source i's row k is due at time (k + 1/2) / rate i, and the earliest go."""
        # Every row that is due by this time is surely among them, and it leaves only a few to place.
        time = Fraction(max(total - len(self.rates), 0), sum(self.rates))
        counts = [int(time * rate + Fraction(1, 2)) for rate in self.rates]
        due = [
            (Fraction(2 * count + 1, rate), i) for i, (count, rate) in enumerate(zip(counts, self.rates, strict=True))
        ]
        heapq.heapify(due)
        for _ in range(total - sum(counts)):
            source = due[0][1]
            counts[source] += 1
            heapq.heapreplace(due, (Fraction(2 * counts[source] + 1, self.rates[source]), source))
        return counts

    def _rows(self, source: int, start: int, stop: int) -> list[int]:
        size = self.sizes[source]
        rows: list[int] = []
        for epoch in range(start // size, -(-stop // size)):
            positions = np.arange(max(start - epoch * size, 0), min(stop - epoch * size, size))
            rows += permute(positions, size, derive_seed(self.seed, self.names[source], epoch)).tolist()
        return rows
