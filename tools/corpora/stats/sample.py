"""Chooses the sample from all units' candidates, and weighs its documents.

As many are taken from the compared corpus and from the rejected records, where each reason gets at least 200 or all
that it has. Of 10,000, a share of 10% has a standard error of 0.3 points.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.tools.corpora.stats.passes import CorpusUnit, SampledDocument

LEAST_PER_REASON = 200

Stratum = tuple[str, str]
"""A part of the corpus, and for the rejected part a reason."""


class Sample:
    """`size` documents of each part. The reasons share theirs by their counts, and a rare one gets more than that."""

    def __init__(self, units: list[CorpusUnit], counts: Counter[Stratum], size: int, folder: OutputDir) -> None:
        self._counts, self._folder = counts, folder
        self._drawn = defaultdict[Stratum, list[tuple[int, int, int]]](list)
        totals = {part: sum(count for (own, _), count in counts.items() if own == part) for part, _ in counts}
        for number, unit in enumerate(units):
            for reason, candidates in unit.load(folder, "drawn").items():
                stratum = unit.part, reason
                most = max(size * counts[stratum] // max(totals[unit.part], 1), min(size, LEAST_PER_REASON))
                more = [(draw, number, position) for draw, position in candidates]
                self._drawn[stratum] = sorted(self._drawn[stratum] + more)[:most]
        positions = defaultdict(set)
        for drawn in self._drawn.values():
            for _, number, position in drawn:
                positions[number].add(position)
        self.units = {
            number: replace(units[number], sampled=frozenset(positions[number])) for number in sorted(positions)
        }

    def load(self, part: str) -> list[SampledDocument]:
        """Return a part's measured documents, each stratum's in the random order of their hashes."""
        rows = {number: unit.load(self._folder, "measured") for number, unit in self.units.items() if unit.part == part}
        return [
            SampledDocument(**rows[number][str(position)] | {"weight": self._counts[stratum] / len(drawn)})
            for stratum, drawn in sorted(self._drawn.items())
            if stratum[0] == part
            for _, number, position in drawn
        ]
