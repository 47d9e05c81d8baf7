"""The order of rows, their tensors, and the schedule."""

import random
from collections import Counter
from itertools import pairwise

import pytest
import torch
import transformers

from llm_foundry.distributed.dataloader.batches import Collator
from llm_foundry.distributed.training.schedule import get_lr_factor
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.tokens.dataset import open_dataset
from llm_foundry.shared.training.stream import DataStream
from llm_foundry.shared.training.world import World
from llm_foundry.tools.benchmarks.token_stores import write_store

from helpers import PACK, main, run


def stream(batch_rows, sizes, rates=None, seed=0):
    return DataStream(
        1, batch_rows, seed, [f"source {n}" for n in range(len(sizes))], sizes, rates or sizes, [0] * len(sizes)
    )


def rows(source, steps):
    return [pair for step in range(1, steps + 1) for pair in source.get_rows(step)]


def test_every_epoch_is_a_new_permutation_whatever_the_batch_size():
    order = [row for _, row in rows(stream(7, [50]), 50)]
    epochs = [order[start : start + 50] for start in range(0, 350, 50)]
    assert all(sorted(epoch) == list(range(50)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 7
    assert [row for _, row in rows(stream(175, [50]), 2)] == order
    assert [row for _, row in rows(stream(7, [50], seed=1), 50)] != order


def test_an_epoch_of_pooled_sources_is_each_of_their_rows_once():
    assert sorted(rows(stream(10, [13, 50, 37]), 10)) == [
        (n, row) for n, size in enumerate([13, 50, 37]) for row in range(size)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_a_mixture_keeps_its_shares_at_every_step(seed):
    rng = random.Random(seed)
    rates = [rng.randint(1, 10 ** rng.randint(1, 12)) for _ in range(rng.randint(1, 5))]
    mixture, seen = stream(rng.randint(1, 9), [11] * len(rates), rates), Counter()
    for step in range(1, 40):
        batch = mixture.get_rows(step)
        assert len(batch) == mixture.batch_rows
        seen.update(source for source, _ in batch)
        assert all(abs(seen[n] - seen.total() * rate / sum(rates)) < 2 for n, rate in enumerate(rates))


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_ranks_divide_a_batch_and_only_padding_and_boundaries_go_untrained(tmp_path, ranks):
    """EOS has the id 0 here, which is also the id that pads."""
    documents = [[*range(10 * number + 1, 10 * number + 2 + number % 5), 0] for number in range(12)]
    run(PACK, input=write_store(tmp_path / "store", [documents], 400), output=tmp_path / "packed", seq_len=11)
    dataset = open_dataset(str(tmp_path / "packed"))
    everything = [(0, row) for row in range(len(dataset))]
    batches = [Collator([dataset], 2, World(torch.device("cpu"), rank, ranks))(everything) for rank in range(ranks)]
    assert len({tuple(micro.input_ids.shape for micro in batch.micro_batches) for batch in batches}) == 1
    pairs = [
        pair
        for batch in batches
        for micro in batch.micro_batches
        for pair in zip(micro.input_ids.flatten().tolist(), micro.targets.flatten().tolist(), strict=True)
        if pair[1] != -100
    ]
    assert sorted(pairs) == sorted(pair for document in documents for pair in pairwise(document))
    assert sum(batch.targets for batch in batches) == len(pairs)
    assert sum(batch.tokens for batch in batches) == sum(map(len, documents)) < 11 * len(dataset)


@pytest.mark.parametrize(
    ("ours", "name", "theirs"),
    [
        ({"lr_scheduler_type": "linear"}, "linear", {}),
        ({"lr_scheduler_type": "constant"}, "constant_with_warmup", {}),
        ({"min_lr_rate": 0.1}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        (
            {"lr_scheduler_type": "warmup_stable_decay"},
            "warmup_stable_decay",
            {"num_decay_steps": 5, "decay_type": "linear"},
        ),
        (
            {"lr_scheduler_type": "warmup_stable_decay", "decay_type": "1-sqrt", "decay_ratio": 0.2},
            "warmup_stable_decay",
            {"num_decay_steps": 10, "decay_type": "1-sqrt"},
        ),
    ],
)
def test_schedules_equal_those_of_transformers(ours, name, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (expected,) = transformers.get_scheduler(name, optimizer, 7, 50, theirs).lr_lambdas
    found = [get_lr_factor(step, 50, TrainingConfig(warmup_steps=7, **ours))[0] for step in range(1, 51)]
    assert found == pytest.approx([expected(done) for done in range(50)])


if __name__ == "__main__":
    main(__file__)
