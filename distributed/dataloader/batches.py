"""Building batches for pretraining: collates a step's rows into this rank's tensors, and prefetches them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from llm_foundry.distributed.dataloader.documents import Documents
from llm_foundry.distributed.dataloader.masking import MlmMasker
from llm_foundry.shared.tokens.dataset import IGNORE_INDEX, TokenDataset, get_max_length
from llm_foundry.shared.training.stream import DataStream
from llm_foundry.shared.training.world import World

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """One forward pass's tensors, of (rows, length). `targets` holds what each position must predict."""

    input_ids: Tensor
    targets: Tensor
    attention_mask: Tensor
    documents: Documents

    @classmethod
    def from_tensors(
        cls, input_ids: Tensor, positions: Tensor, targets: Tensor, attention_mask: Tensor | None = None
    ) -> "MicroBatch":
        attention_mask = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask
        return cls(input_ids, targets, attention_mask, Documents.from_positions(positions))

    def to(self, device: torch.device) -> "MicroBatch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, change: Callable[[Tensor], Tensor]) -> "MicroBatch":
        tensors = (change(self.input_ids), change(self.targets), change(self.attention_mask))
        return MicroBatch(*tensors, self.documents.map(change))


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a global batch."""

    micro_batches: list[MicroBatch]
    tokens: int
    """How many it has, without padding. `targets` is how many of them have a loss.

    Of ranks that share their rows only the first counts them, so that a sum over all ranks is the global batch's.
    """
    targets: int
    document_lengths: Sequence[int] = ()


@dataclass(frozen=True)
class Collator:
    """Turns rows of token stores into a rank's micro-batches."""

    datasets: Sequence[TokenDataset]
    micro_rows: int
    world: World
    masking: MlmMasker | None = None
    ignored_ids: Sequence[int] = ()
    context: int = 1
    """This many neighbouring ranks get the same rows, for context parallelism."""

    @property
    def data_ranks(self) -> int:
        """How many ranks have different rows."""
        return self.world.size // self.context

    def __call__(self, rows: Sequence[tuple[int, int]], step: int = 0) -> RankBatch:
        """Take this rank's share of (source, row) pairs.

        All ranks get the same shapes, since each pass is a collective. Where the rows do not divide, a row
        of padding fills in and counts for nothing.
        """
        length = get_max_length(self.datasets)
        per_rank = -(-len(rows) // self.data_ranks)
        # Padding is a separate last document, so real tokens never attend to it.
        input_ids = np.zeros((per_rank, length), np.int64)
        position_ids = np.tile(np.arange(length), (per_rank, 1))
        targets = np.full((per_rank, length), IGNORE_INDEX)
        attention_mask = np.zeros((per_rank, length), bool)
        for slot, (source, index) in enumerate(rows[self.world.rank // self.context :: self.data_ranks]):
            row = self.datasets[source].arrays(index)
            size = len(row["input_ids"])
            position_ids[slot] = np.concatenate([row["position_ids"], np.arange(length - size)])
            if self.masking:
                input_ids[slot, :size], targets[slot, :size] = self.masking(row["input_ids"], step, source, index)
            else:
                input_ids[slot, :size], targets[slot, : size - 1] = row["input_ids"], row["labels"][1:]
            attention_mask[slot, :size] = True
        targets[np.isin(targets, self.ignored_ids)] = IGNORE_INDEX
        arrays = (input_ids, position_ids, targets, attention_mask)
        parts = zip(*(torch.from_numpy(array).split(self.micro_rows) for array in arrays), strict=True)
        micro_batches = [MicroBatch.from_tensors(*part) for part in parts]
        if self.world.device.type == "cuda":
            micro_batches = [micro_batch.map(Tensor.pin_memory) for micro_batch in micro_batches]
        if self.world.rank % self.context:
            return RankBatch(micro_batches, 0, 0)
        tokens, starts = int(attention_mask.sum()), np.flatnonzero(position_ids[attention_mask] == 0)
        lengths = np.diff(starts, append=tokens).tolist()
        return RankBatch(micro_batches, tokens, int((targets != IGNORE_INDEX).sum()), lengths)


@dataclass(frozen=True)
class PretrainingDataLoader:
    """Builds each training step's batch: `stream` picks its rows, and `collator` turns them into tensors."""

    stream: DataStream
    collator: Collator
    num_workers: int

    def get_batch(self, step: int) -> RankBatch:
        return self.collator(self.stream.get_rows(step), step)

    def iterate(self, steps: range) -> Iterator[tuple[int, RankBatch]]:
        return zip(steps, prefetch(self.get_batch, steps, self.num_workers), strict=True)


def prefetch(make: Callable[[int], T], steps: Iterable[int], threads: int = 1) -> Iterator[T]:
    """Yield `make(step)` for each step, in order, computed ahead in threads."""
    with ThreadPoolExecutor(max(threads, 1), "batches") as pool:
        waiting: deque[Future[T]] = deque()
        for step in steps:
            waiting.append(pool.submit(make, step))
            if len(waiting) > threads + 1:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
