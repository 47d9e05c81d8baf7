"""Simulation of one rank's real step in a world of any size, with a fake process group and fake tensors.

A fake tensor has no value to hand to the host, so a step that would wait for one fails here.
"""

import warnings
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llm_foundry.distributed.dataloader.batches import MicroBatch, RankBatch
from llm_foundry.distributed.modeling.architecture import build_model_config
from llm_foundry.distributed.modeling.freezing import freeze_weights
from llm_foundry.distributed.modeling.fused_loss import CHUNK_LOGITS
from llm_foundry.distributed.modeling.kernel_selection import Kernels
from llm_foundry.distributed.ops import attention, grouped_mm
from llm_foundry.distributed.parallel.expert_parallel import ExpertDispatcher, estimate_ranks_per_token
from llm_foundry.distributed.parallel.shards import to_local
from llm_foundry.distributed.planner.auto import complete_layout
from llm_foundry.distributed.planner.hardware import Hardware
from llm_foundry.distributed.planner.layouts import CostEstimator
from llm_foundry.distributed.planner.traffic import list_collectives
from llm_foundry.distributed.planner.workload import ModelSizes, Workload
from llm_foundry.distributed.run_config import read_sections
from llm_foundry.distributed.training.build import parallelize_model
from llm_foundry.distributed.training.loop import StepRunner, TrainState
from llm_foundry.distributed.training.optimizer import ShardedOptimizer
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.config import read_config
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.requirements import require_attributes

# By torch's name for a collective: ours, and which of its arguments is the whole tensor.
_COLLECTIVES = {
    "_allgather_base_": ("all_gather", 0),
    "allgather_": ("all_gather", 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "broadcast_": ("broadcast", 0),
    "allreduce_": ("all_reduce", 0),
    "alltoall_base_": ("all_to_all", 1),
    "all_to_all_single": ("all_to_all", 0),
}


class _FakeLayout(ParallelLayout):
    def _mesh(self, **sizes: int) -> DeviceMesh:  # without the timeout, which the fake backend refuses
        return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class _EqualRanks(World):
    def sum(self, *values: float, long_timeout: bool = False) -> list[float]:
        return [value * self.size for value in values]


class _EvenExchange(ExpertDispatcher):
    def read_sizes(self, sizes: Tensor, choices: Tensor, own_experts: int) -> list[list[int]]:
        ranks, (tokens, per_token) = self.group.size(), choices.shape
        rows = round(tokens * estimate_ranks_per_token(own_experts * ranks, per_token, ranks) / ranks)
        return [[rows] * ranks, [rows] * ranks, [choices.numel() // ranks] * ranks]


@dataclass
class StepCounts:
    """A step's collective calls and bytes by kind, and its peak memory."""

    calls: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)
    peak_memory: int = 0


class CollectiveCounter(TorchDispatchMode):
    """Counts the collectives that run inside it."""

    def __init__(self, counts: StepCounts) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts = counts

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back with the local tensors
        name = function.overloadpacket.__name__
        if function.namespace == "c10d" or (function.namespace == "_c10d_functional" and name in _COLLECTIVES):
            kind, place = _COLLECTIVES[name]
            self._counts.calls[kind] += 1
            self._counts.bytes[kind] += sum(tensor.nbytes for tensor in tree_leaves(args[place]))
        return function(*args, **kwargs or {})


class _TotalMemory(MemTracker):
    """A memory tracker without the accounts by module, which allow a single pass only."""

    def _ignore(self, *_: Any) -> None:
        pass

    _pre_fw_hook = _post_fw_hook = _pre_bw_hook = _post_bw_hook = _ignore  # type: ignore[assignment]


@contextmanager
def fake_world(ranks: int) -> Iterator[World]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The module hierarchy")
            yield _EqualRanks(torch.device("cpu"), 0, ranks)
    finally:
        dist.destroy_process_group()


@contextmanager
def _chunk_as_on_gpu() -> Iterator[None]:
    on_cpu, CHUNK_LOGITS["cpu"] = CHUNK_LOGITS["cpu"], CHUNK_LOGITS["cuda"]
    try:
        yield
    finally:
        CHUNK_LOGITS["cpu"] = on_cpu


def simulate(architecture: Any, work: Workload) -> StepCounts:
    """Take a step under FSDP or on one rank, with routers that spread the tokens evenly. DDP needs real ranks."""
    require_attributes(MemTracker, "_pre_fw_hook", "_post_fw_hook", "_pre_bw_hook", "_post_bw_hook")
    training, counts = replace(work.training, bf16=work.value_bytes == 2), StepCounts()
    tokens, size = int(work.rank_tokens), work.sizes.vocabulary
    passes = torch.arange(work.seq_len).repeat(work.rank_rows, 1).split(training.micro_batch_rows)
    examples = [MicroBatch.from_tensors(ids % size, ids, ids % size) for ids in passes]
    with fake_world(work.ranks) as world:
        layout = _FakeLayout(work.parallel, world)
        layout.dispatcher = layout.dispatcher and _EvenExchange(layout.dispatcher.group)
        with FakeTensorMode(allow_non_fake_inputs=True) as fake:
            model = build_empty_model(architecture, "cpu")
        # Outside the mode, since a mesh needs the values of its ranks.
        kernels = Kernels(attention.sdpa, grouped_product=grouped_mm.grouped_mm)
        objective = parallelize_model(model, training, layout, kernels)
        with fake:
            optimizer, memory = ShardedOptimizer(model, training, layout), _TotalMemory()
            batch = RankBatch([example.map(Tensor.clone) for example in examples], tokens, tokens)
            memory.track_external(*map(to_local, [*model.parameters(), *optimizer.state().values()]))
            with memory, CollectiveCounter(counts):
                StepRunner(training, 1, layout, objective, objective, optimizer).train_step(1, batch, TrainState())
    counts.peak_memory = memory.get_tracker_snapshot("peak")[world.device]["Total"]
    return counts


def compare(
    config: Path, overrides: list[str], ranks: int, seq_len: int, clusters: list[Hardware], mfu: float
) -> Iterator[dict[str, Any]]:
    """For each cluster, yield the layout that train.py would take: its step by the formulas, and as simulated."""
    sections = Namespace(sections=read_config(config), config=config, set=overrides)
    section, training, parallel = read_sections(sections)
    model = build_empty_model(build_model_config(section, section.get("vocab_size", 32_000), None))
    freeze_weights(model, training, [], torch.device("cpu"))
    estimator, simulated = CostEstimator(model, training, [], seq_len), dict[str, StepCounts]()
    given = Workload(ModelSizes.from_model(model), training, parallel, ranks, seq_len)
    for hardware in clusters:
        work = complete_layout(estimator, given, hardware)
        if ranks > 1 and not work.sharded:
            raise UserError(f'{config}: DDP cannot be simulated. Set parallel.strategy = "fsdp", or --ranks 1.')
        if repr(work) not in simulated:
            with _chunk_as_on_gpu():
                simulated[repr(work)] = simulate(model.config, work)
        counts, cost = simulated[repr(work)], estimator.estimate(work, hardware, mfu)
        formula: dict[str, float] = defaultdict(float)
        for flow in list_collectives(work):
            formula[flow.kind] += flow.bytes
        best, worst = cost.seconds
        yield {
            "config": config.stem,
            "per_node": hardware.per_node,
            "layout": work.describe_layout(),
            "accumulation": work.accumulation,
            "rows": work.training.micro_batch_rows,
            "calls": counts.calls,
            "bytes": {"counted": counts.bytes, "formula": formula},
            "memory": {"tracked": counts.peak_memory, "estimated": round(cost.memory.total), "fits": cost.fits},
            "scaling": {
                "overlapped": cost.compute_seconds / best,
                "without_overlap": cost.compute_seconds / worst,
                "without_recomputation": (cost.compute_seconds - cost.repeated_seconds) / best,
            },
        }
