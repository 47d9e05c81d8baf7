"""Validation during pretraining: the loss on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from llm_foundry.distributed.dataloader.batches import Collator, RankBatch, prefetch
from llm_foundry.distributed.modeling.objective import Objective, eval_mode
from llm_foundry.shared.tokens.dataset import IGNORE_INDEX, TokenDataset
from llm_foundry.shared.utils.formatting import shorten_paths
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.shared.utils.seeds import derive_seed, permute


@dataclass(frozen=True)
class Validator:
    """Computes the loss on the validation sets, with their rows shared out over the ranks."""

    datasets: Sequence[TokenDataset]
    collator: Collator
    """The one for training, so that the same tokens are left out and masked."""
    micro_rows: int
    max_rows: int | None

    def __call__(self, objective: Objective) -> dict[str, float]:
        """Return `eval_loss` over all sets, and with several, `eval_loss/NAME` for each."""
        totals = [self.sum_loss(objective, dataset) for dataset in self.datasets]
        values = {"eval_loss": sum(loss for loss, _, _ in totals) / max(sum(count for _, count, _ in totals), 1)}
        if len(totals) > 1:
            for name, (loss, count, _) in zip(get_short_names(self.datasets), totals, strict=True):
                values[f"eval_loss/{name}"] = loss / max(count, 1)
        return values

    def select_rows(self, dataset: TokenDataset) -> Sequence[int]:
        if not self.max_rows or self.max_rows >= len(dataset):
            return range(len(dataset))
        # Packed rows are ordered by length, so the first ones would be no fair sample.
        return sorted(permute(np.arange(self.max_rows), len(dataset), derive_seed("validation")).tolist())

    def sum_loss(
        self, objective: Objective, dataset: TokenDataset, sizes: NDArray[np.int64] | None = None
    ) -> list[float]:
        """Return the summed loss, the number of targets, and their bytes if `sizes` has those of each id."""
        collate = replace(self.collator, datasets=[dataset], micro_rows=self.micro_rows)
        rows = self.select_rows(dataset)
        world = collate.world
        starts = range(0, len(rows), self.micro_rows * world.size)

        def batch_at(start: int) -> RankBatch:
            return collate([(0, row) for row in rows[start : start + starts.step]])

        loss, targets, size = torch.zeros((), dtype=torch.float64, device=world.device), 0, 0
        with eval_mode(objective), show_progress("validation", len(starts), quiet=not world.is_main) as report:
            for number, batch in enumerate(prefetch(batch_at, starts), 1):
                (micro_batch,) = batch.micro_batches
                loss += objective(micro_batch.to(world.device))
                targets += batch.targets
                if sizes is not None:
                    size += sizes[micro_batch.targets[micro_batch.targets != IGNORE_INDEX].numpy()].sum()
                report(number)
        return world.sum(float(loss), targets, size)


def get_short_names(datasets: Sequence[TokenDataset]) -> list[str]:
    return shorten_paths([dataset.folder for dataset in datasets])
