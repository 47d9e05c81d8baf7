"""Loss on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from llm_foundry.distributed.feeding.batches import Collator, prepared_ahead
from llm_foundry.distributed.modeling.objective import Objective
from llm_foundry.distributed.parallel.world import World
from llm_foundry.shared.seeds import derive_seed, permute
from llm_foundry.shared.tokens.dataset import TokenDataset


@dataclass(frozen=True)
class Validator:
    datasets: Sequence[TokenDataset]
    micro_rows: int
    max_rows: int | None
    world: World

    def __call__(self, objective: Objective) -> dict[str, float]:
        """Return `eval_loss` over all sets, and with several, `eval_loss/NAME` for each."""
        totals = [self.total(objective, dataset) for dataset in self.datasets]
        values = {"eval_loss": sum(loss for loss, _ in totals) / max(sum(count for _, count in totals), 1)}
        if len(totals) > 1:
            for name, (loss, count) in zip(short_names(self.datasets), totals, strict=True):
                values[f"eval_loss/{name}"] = loss / max(count, 1)
        return values

    def rows(self, dataset: TokenDataset) -> Sequence[int]:
        if not self.max_rows or self.max_rows >= len(dataset):
            return range(len(dataset))
        # Packed rows are ordered by length, so the first ones would be no fair sample.
        return sorted(permute(np.arange(self.max_rows), len(dataset), derive_seed("validation")).tolist())

    @torch.no_grad()
    def total(self, objective: Objective, dataset: TokenDataset) -> tuple[float, float]:
        """Return the summed loss, and the number of targets."""
        collate, rows = Collator([dataset], self.micro_rows, self.world), self.rows(dataset)
        stride = self.micro_rows * self.world.size
        loss, targets = torch.zeros((), dtype=torch.float64, device=self.world.device), 0
        objective.eval()
        for batch in prepared_ahead(
            lambda start: collate([(0, row) for row in rows[start : start + stride]]), range(0, len(rows), stride)
        ):
            loss += objective(batch.micro_batches[0].to(self.world.device))
            targets += batch.targets
        objective.train()
        loss_sum, count = self.world.sum(float(loss), targets)
        return loss_sum, count


def short_names(datasets: Sequence[TokenDataset]) -> list[str]:
    """Name each data set by as few of its path's last parts as tell all of them apart."""
    paths = [dataset.folder.absolute().parts for dataset in datasets]
    for depth in range(1, max(map(len, paths))):
        if len(set(names := [Path(*parts[-depth:]).as_posix() for parts in paths])) == len(paths):
            return names
    return [f"{parts[-1]}-{number}" for number, parts in enumerate(paths, 1)]
