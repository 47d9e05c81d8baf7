"""The order of examples for TRL's trainers that sample completions, which a restart must not change."""

from collections.abc import Iterator
from typing import Any

from trl.trainer.utils import RepeatSampler

from llm_foundry.alignment.training.trainer_mixin import CheckpointingMixin
from llm_foundry.shared.utils.seeds import derive_seed


class EpochSampler(RepeatSampler):
    """TRL's sampler, seeded by the epoch. The original would repeat the first epoch's order after a restart."""

    epoch = 0

    def __iter__(self) -> Iterator[int]:
        if self.shuffle:
            self.generator.manual_seed(derive_seed(self.seed, "epoch", self.epoch))
        yield from super().__iter__()


class EpochSamplerMixin(CheckpointingMixin):
    """Gives an `EpochSampler` to a trainer that has a `RepeatSampler`."""

    library_methods = (*CheckpointingMixin.library_methods, "_get_train_sampler", "_run_epoch")

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        own = super()._get_train_sampler(dataset)
        counts = (own.mini_repeat_count, own.batch_size, own.repeat_count)
        self._sampler = EpochSampler(own.data_source, *counts, own.shuffle, own.seed)
        return self._sampler

    def _run_epoch(self, *, epoch: int, **named: Any) -> None:
        self._sampler.epoch = epoch  # set_epoch does not get through a loader that is both sharded and resumed
        super()._run_epoch(epoch=epoch, **named)
