"""Muon's exchange of matrices. With the same gradients, every layout must give one process's weights.

This file is also what the ranks run.
"""

import json
import random
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import helpers

if __name__ == "__main__":
    helpers.use_this_checkout()

from llm_foundry.distributed.parallel.balancing import deal
from llm_foundry.distributed.parallel.shards import gather_whole
from llm_foundry.distributed.training import muon
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training_config import ParallelConfig
from llm_foundry.shared.training.world import World
from llm_foundry.tools.benchmarks.simulation import CollectiveCounter, StepCounts

from training_helpers import finish_ranks, start_ranks

pytestmark = pytest.mark.xdist_group("muon")

CPU = torch.device("cpu")
# Rows that leave a shard short or empty, a depthwise filter, and stacks of experts that are cut or kept whole.
SHAPES = [(30, 30), (43, 30), (30, 43), (5, 30), (30, 30), (43, 30), (2, 9), (18, 1, 4), (6, 8, 12), (2, 7, 5)]
LAYOUTS = {
    "ddp": ParallelConfig(strategy="ddp"),
    "fsdp": ParallelConfig(strategy="fsdp", replicate=1),
    "hsdp": ParallelConfig(strategy="fsdp", replicate=2),
    "experts": ParallelConfig(strategy="fsdp", replicate=1, expert=2),
    "hsdp-experts": ParallelConfig(strategy="fsdp", replicate=2, expert=2),
}
CASES = {
    "float32": {},
    "bfloat16": {"bf16": True},
    "small buckets": {"bf16": True, "limit": 500},
    "one matrix": {"bf16": True, "shapes": [(3, 1)]},
}


def place(whole, layout):
    """Shard a tensor as the trainer would."""
    if not layout.sharded:
        return whole
    if whole.ndim < 3 or whole.shape[1] == 1:
        return distribute_tensor(whole, layout.mesh, [Replicate(), Shard(0)], src_data_rank=None)
    if layout.expert_degree == 1:
        cut = whole.shape[1] % layout.shards == 0
        return distribute_tensor(whole, layout.mesh, [Replicate(), Shard(int(cut))], src_data_rank=None)
    return distribute_tensor(whole, layout.expert_mesh, [Replicate(), Shard(1), Shard(0)], src_data_rank=None)


def train(layout, bf16=False, shapes=SHAPES, limit=muon.BUCKET_VALUES):
    """Return how three steps change the weights, and the last step's collectives."""
    torch.manual_seed(0)
    start = [torch.randn(shape) / 10 for shape in shapes]
    weights = [torch.nn.Parameter(place(each.clone(), layout)) for each in start]
    optimizer = muon.Muon(dict(enumerate(weights)), 0.1, layout, bf16)
    for step in (1, 2, 3):
        for weight in weights:
            weight.grad = place(torch.randn(weight.shape), layout)
        with patch.multiple(muon, BUCKET_VALUES=limit, BATCH_VALUES=limit), CollectiveCounter(counts := StepCounts()):
            optimizer.step(step, 0.1, torch.tensor(1.0), torch.tensor(True))
    changes = [gather_whole(weight.detach(), CPU) - before for weight, before in zip(weights, start, strict=True)]
    return {"changes": changes} | {key: dict(getattr(counts, key)) for key in ("calls", "bytes")}


def train_alone(**case):
    return train(ParallelLayout(ParallelConfig(), World(CPU)), **case)["changes"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("muon")
    finish_ranks(start_ranks(4, Path(__file__), folder))
    return [torch.load(folder / f"{rank}.pt") for rank in range(4)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_gets_the_weights_of_one_process(ranks, layout, case):
    expected = train_alone(**CASES[case])
    for rank in ranks:
        torch.testing.assert_close(rank[layout, case]["changes"], expected, atol=1e-6, rtol=0)


def test_bfloat16_only_rounds():
    for rounded, exact in zip(train_alone(bf16=True), train_alone(), strict=True):
        assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.1


def test_each_matrix_is_orthogonalised_on_its_own_whatever_shares_its_batch():
    torch.testing.assert_close(train_alone(), train_alone(limit=1), atol=1e-5, rtol=0)


def test_all_shapes_travel_in_one_round_without_padding(ranks):
    values = sum(torch.Size(shape).numel() for shape in SHAPES)
    assert ranks[0]["ddp", "bfloat16"]["calls"] == {"all_to_all": 1, "all_gather": 1}
    assert ranks[0]["ddp", "bfloat16"]["bytes"]["all_gather"] == pytest.approx(2 * values, abs=8)
    assert ranks[0]["fsdp", "bfloat16"]["calls"] == {"all_to_all": 2}
    travelling = values - 2 * 7 * 5  # whole experts stay where they are
    for case, size in (("bfloat16", 2), ("float32", 4)):
        assert sum(rank["fsdp", case]["bytes"]["all_to_all"] for rank in ranks) == 2 * size * travelling


def test_buckets_bound_what_a_round_holds(ranks):
    assert ranks[0]["ddp", "small buckets"]["calls"]["all_gather"] == 9  # only the two smallest neighbours share one


def test_dealing_gives_out_each_update_once_and_balances_the_work():
    rng = random.Random(0)
    for _ in range(50):
        shapes = [(rng.randint(2, 4096), rng.randint(2, 4096)) for _ in range(rng.randint(1, 100))]
        updates = [muon.Update.from_local(each := torch.empty(shape, device="meta"), each, 1) for shape in shapes]
        by_rank = deal(updates, lambda update: update.flops, rng.randint(1, 70))
        assert sorted(id(update) for own in by_rank for update in own) == sorted(map(id, updates))
        loads = [sum(update.flops for update in own) for own in by_rank]
        busiest = by_rank[loads.index(max(loads))]
        assert max(loads) - min(update.flops for update in busiest) <= min(loads)


@pytest.mark.full
def test_the_benchmark_picks_each_best_rate_and_compares_on_other_seeds(tmp_path):
    source = helpers.write(tmp_path / "a.jsonl", helpers.documents(50))
    rates = {"adamw_rates": [1e-9, 1e-2], "muon_rates": [1e-9, 0.1], "other_rates": [1e-9, 2e-2]}
    printed = helpers.run("tools/benchmarks/muon", input=source, steps=6, seeds=[1], **rates)
    found = json.loads(printed[printed.rindex("\n{\n") :])
    assert found["settings"] == {
        "adamw": {"learning_rate": 1e-2},
        "muon": {"optim": "muon", "muon_learning_rate": 0.1, "learning_rate": 2e-2},
    }
    assert found["adamw_losses"] != [found["adamw_loss_by_rate"]["0.01"]]
    enough = [int(steps) for steps, losses in found["muon_losses_by_steps"].items() if losses <= found["adamw_losses"]]
    assert found["muon_steps_needed"] == min(enough)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    world = World(CPU, dist.get_rank(), dist.get_world_size())
    layouts = {name: ParallelLayout(parallel, world) for name, parallel in LAYOUTS.items()}
    found = {(name, case): train(layout, **CASES[case]) for name, layout in layouts.items() for case in CASES}
    torch.save(found, Path(sys.argv[1], f"{world.rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()
