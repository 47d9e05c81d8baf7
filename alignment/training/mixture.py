"""The sampler of a mixture: pretraining's, cut into the epochs that Trainer counts.

An epoch has as many trained tokens as all inputs together, rounded up to whole steps. The next goes on where it
stopped, so no example comes again before all of its input have come. The batches depend on the seed and the global
batch, and not on the number of ranks. With `packing`, each input is packed by itself. The manifest's `mixture` has each
input's tokens, share and epochs, which for a part of an epoch count each row with its input's mean length.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from torch.utils.data import Sampler

from llm_foundry.alignment.preprocessing.prepare import InputExamples
from llm_foundry.shared.training.stream import DataStream

_RATE_SCALE = 10**12


class MixtureSampler(Sampler[int]):
    """Draws from the inputs' rows, laid end to end, so that each input gives its share of the trained tokens.

    An epoch has as many of those as all inputs together, in whole global batches so that no rank has to fill one up.
    An input's order runs on through the epochs, so none of its rows comes again before all have come.
    """

    epoch = 0

    def __init__(self, inputs: Sequence[InputExamples], shares: Sequence[float], batch: int, seed: int) -> None:
        self.inputs, self.shares, sizes = inputs, shares, [len(each.rows) for each in inputs]
        total = sum(each.trained_tokens for each in inputs)
        rows = [
            share * total / each.trained_tokens * len(each.rows) for each, share in zip(inputs, shares, strict=True)
        ]
        rates = [math.ceil(_RATE_SCALE * count / sum(rows)) for count in rows]
        self.stream = DataStream(0, batch, seed, list(map(str, range(len(sizes)))), sizes, rates, [0] * len(sizes))
        self.steps_per_epoch = math.ceil(round(sum(rows)) / batch)
        self._starts = [0, *accumulate(sizes)]

    def __len__(self) -> int:
        return self.steps_per_epoch * self.stream.batch_rows

    def __iter__(self) -> Iterator[int]:
        for step in range(self.epoch * self.steps_per_epoch, (self.epoch + 1) * self.steps_per_epoch):
            yield from (self._starts[source] + row for source, row in self.stream.get_rows(step))

    def summarize(self, steps: int) -> list[dict[str, Any]]:
        """Return what each input gives in so many steps. Its rows count with their mean number of trained tokens."""
        drawn = zip(self.inputs, self.stream.count_rows_before(steps), strict=True)
        epochs = [count / len(each.rows) for each, count in drawn]
        tokens = [round(each.trained_tokens * own) for each, own in zip(self.inputs, epochs, strict=True)]
        return [
            {"name": each.name, "weight": weight, "trained_tokens": own, "share": own / sum(tokens), "epochs": passes}
            for each, weight, own, passes in zip(self.inputs, self.shares, tokens, epochs, strict=True)
        ]
