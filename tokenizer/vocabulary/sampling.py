"""A seeded sample of the text that a tokenizer is trained on."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import Any

from llm_foundry.shared.inputs.discovery import ResolvedInput
from llm_foundry.shared.inputs.records import read_records
from llm_foundry.shared.record_stage import RecordPlan
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.batching import split_passages
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.seeds import derive_seed


class TextSampler:
    """Reads the inputs twice, to measure and then to draw from them, so that no text is held."""

    def __init__(self, plan: RecordPlan, inputs: list[ResolvedInput], size_mib: int, seed: int) -> None:
        self._plan, self._limit, self._seed = plan, size_mib << 20, seed
        self._specs = [found.spec for found in inputs]
        owners = {id(source): number for number, found in enumerate(inputs) for source in found.sources}
        self._input_of = {unit.name: owners[id(unit.parts[0].source)] for unit in plan.units}
        self._sizes: Counter[int] = Counter()
        self.used: Counter[int] = Counter()

    def measure(self, folder: OutputDir, keep_rejected: str) -> list[dict[str, Any]]:
        counts: list[dict[str, Any]] = []
        for record, output in self._plan.records(folder, keep_rejected, counts, "measuring"):
            self._sizes[self._input_of[output.name]] += (size := len(record.plain_text().encode()))
            output.totals["bytes"] += size
        return counts

    def count_bytes(self, numbers: range) -> int:
        """Return about how large the sample of these inputs is."""
        return min(self._limit, sum(self._sizes[number] for number in numbers))

    def _compute_rates(self, numbers: range, weights: list[float] | None) -> dict[int, float]:
        """Return how often each input's text is used. A small one with a large weight is repeated."""
        sizes = [self._sizes[number] for number in numbers]
        if not sum(sizes) or (weights and 0 in sizes):
            raise UserError(f"{self._specs[numbers[sizes.index(0)]]} holds no text.")
        weights, total = weights or [float(size) for size in sizes], self.count_bytes(numbers)
        rates = (total * weight / sum(weights) / max(size, 1) for weight, size in zip(weights, sizes, strict=True))
        return dict(zip(numbers, rates, strict=True))

    def texts(self, numbers: range, weights: list[float] | None = None) -> Iterator[str]:
        """Yield a sample of the inputs with these numbers, in passages."""
        rates = self._compute_rates(numbers, weights)
        for number, rate in rates.items():
            log.info(f"{self._specs[number]}: training on {rate:.1%} of its text")
        for unit in (unit for unit in self._plan.units if self._input_of[unit.name] in numbers):
            number, rng = self._input_of[unit.name], random.Random(derive_seed(self._seed, unit.name))
            rate = round(rates[number], 9)
            for record in read_records(unit, self._plan.reading, None):
                for passage in split_passages(record.plain_text()):  # so that one huge document is sampled too
                    for _ in range(int(rate) + (rng.random() < rate % 1)):
                        self.used[number] += len(passage.encode())
                        yield passage
