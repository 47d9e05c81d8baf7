"""The sampler of pretraining and of SFT's mixtures: which rows each step takes, as a function of the step.

Each source is an endless sequence of rows, shuffled anew for every epoch. A mixture merges these sequences
at fixed rates. Nothing here knows about ranks or accumulation, and any step is found without replaying
those before it.
"""

import heapq
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from llm_foundry.shared.utils.seeds import derive_seed, permute

Skips = dict[str, list[list[int]]]
"""By source, sorted [start, stop) ranges of its sequence that no step takes. They hold for any batch size."""


@dataclass(frozen=True)
class DataStream:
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
    skipped: Skips = field(default_factory=dict)

    def get_rows(self, step: int) -> list[tuple[int, int]]:
        """Return a step's global batch, as (source, row) pairs."""
        positions = enumerate(self._get_positions(step))
        return [(source, row) for source, own in positions for row in self._shuffle_rows(source, own)]

    def count_rows_before(self, step: int) -> list[int]:
        """Return how many rows each source has given when `step` begins."""
        drawn = self._count_draws((step - self.first_step) * self.batch_rows)
        return [before + count for before, count in zip(self.used, drawn, strict=True)]

    def add_skips(self, step: int, skips: Skips) -> Skips:
        """Return `skips` together with the rows that `step` takes."""
        joined = dict(skips)
        for name, places in zip(self.names, self._get_positions(step), strict=True):
            if len(places):
                merged: list[list[int]] = []
                for start, stop in sorted([*joined.get(name, []), [int(places[0]), int(places[-1]) + 1]]):
                    if merged and start <= merged[-1][1]:
                        merged[-1][1] = max(merged[-1][1], stop)
                    else:
                        merged.append([start, stop])
                joined[name] = merged
        return joined

    def _get_positions(self, step: int) -> list[NDArray[np.int64]]:
        """Return, for each source, where a step's rows lie in its endless sequence."""
        places = list(map(np.arange, self.count_rows_before(step), self.count_rows_before(step + 1)))
        for name, own in zip(self.names, places, strict=True):
            for start, stop in self.skipped.get(name, []):
                own[own >= start] += stop - start
        return places

    def _count_draws(self, total: int) -> list[int]:
        """Share out `total` rows. Source i's row k is due at time (k + 1/2) / rate i, and the earliest go."""
        # Every row that is due by this time is surely among them, and it leaves only a few to place.
        time = Fraction(max(total - len(self.rates), 0), sum(self.rates))
        counts = [int(time * rate + Fraction(1, 2)) for rate in self.rates]
        sources = enumerate(zip(counts, self.rates, strict=True))
        due = [(Fraction(2 * count + 1, rate), i) for i, (count, rate) in sources]
        heapq.heapify(due)
        for _ in range(total - sum(counts)):
            source = due[0][1]
            counts[source] += 1
            heapq.heapreplace(due, (Fraction(2 * counts[source] + 1, self.rates[source]), source))
        return counts

    def _shuffle_rows(self, source: int, places: NDArray[np.int64]) -> list[int]:
        size = self.sizes[source]
        epochs, positions = np.divmod(places, size)
        rows: list[int] = []
        for epoch in np.unique(epochs).tolist():
            seed = derive_seed(self.seed, self.names[source], epoch)
            rows += permute(positions[epochs == epoch], size, seed).tolist()
        return rows


def get_stream_at(streams: list[DataStream], step: int) -> DataStream:
    return next(stream for stream in reversed(streams) if stream.first_step <= step)
