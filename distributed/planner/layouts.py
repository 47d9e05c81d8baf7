"""The cost model of a parallel layout, and the search for the layout that costs least."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from llm_foundry.distributed.modeling.flops import count_flops_per_token
from llm_foundry.distributed.planner.hardware import Hardware
from llm_foundry.distributed.planner.memory import MemoryEstimate, estimate_peak_memory, measure_activations
from llm_foundry.distributed.planner.traffic import list_collectives
from llm_foundry.distributed.planner.workload import Workload
from llm_foundry.distributed.training.parallelize import check_expert_degree
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.utils.errors import FoundryError, UserError, first_line

# The keys that the search chooses, where they are None.
PARALLEL_KEYS = ("strategy", "replicate", "expert", "reshard_after_forward", "sync_each_batch")
TRAINING_KEYS = ("per_device_train_batch_size", "gradient_checkpointing", "gradient_checkpointing_layers")
MAX_MICRO_TOKENS = 1 << 16
BUSY_EXPERTS = 0.5  # the share of activations that a rank may get on top, if its experts are in demand


class UntraceableModel(FoundryError):
    """A model whose activations cannot be measured with fake tensors."""


@dataclass(frozen=True)
class StepCost:
    """The memory and time that one step of a workload takes."""

    work: Workload
    memory: MemoryEstimate
    fits: bool
    compute_seconds: float
    """Of a step, like the next three."""
    repeated_seconds: float
    """The part of the computing that is forward passes done again."""
    traffic_seconds: float
    exposed_seconds: float
    """The traffic that computing does not hide, at best."""

    @property
    def seconds(self) -> tuple[float, float]:
        """With the best overlap, and with none."""
        return self.compute_seconds + self.exposed_seconds, self.compute_seconds + self.traffic_seconds


@dataclass(frozen=True)
class CostEstimator:
    """Estimates the cost of a model's workloads."""

    model: Any
    """On the meta device, and frozen as `training` says."""
    training: TrainingConfig
    new_tokens: list[int]
    seq_len: int
    _activations: dict[bool, list[float]] = field(default_factory=dict)

    @cached_property
    def _flops(self) -> list[float]:
        """Of a token in both passes, and in the forward pass."""
        return [count_flops_per_token(self.model, self.seq_len, backward=both) or 0 for both in (True, False)]

    def estimate_memory(self, work: Workload) -> MemoryEstimate:
        if work.sharded not in self._activations:
            try:
                found = measure_activations(self.model.config, self.training, self.new_tokens, work.sharded)
            except Exception as error:  # any model's own code runs here
                raise UntraceableModel(
                    f"This {self.model.config.model_type} does not run without real tensors ({first_line(error)}). "
                    "Measure it with train.py --dummy-data."
                ) from None
            self._activations[work.sharded] = found
        return estimate_peak_memory(work, self._activations[work.sharded])

    def fits(self, work: Workload, hardware: Hardware) -> bool:
        memory, has_dispatch = self.estimate_memory(work), work.parallel.get_mesh_shape(work.ranks)[2] > 1
        needed = memory.total + BUSY_EXPERTS * memory.activations * has_dispatch
        return needed <= work.parallel.gpu_memory_utilization * hardware.card.gibibytes * 2**30

    def estimate(self, work: Workload, hardware: Hardware, mfu: float) -> StepCost:
        """Estimate one step of a workload whose layout is set."""
        both, forward = (work.rank_tokens * flops / (hardware.card.flops * mfu) for flops in self._flops)
        counting = forward * work.counting_passes / work.accumulation
        recomputing = forward * work.recomputed / max(len(work.sizes.dense), 1)
        speeds = (hardware.node_gbits * 1e9 / 8, hardware.network_gbits * 1e9 / 8)
        traffic: dict[str | None, float] = defaultdict(float)  # by the passes that can hide it
        for flow in list_collectives(work):
            seconds = flow.seconds(hardware.per_node, *speeds)
            traffic[flow.during] += seconds * (1 - flow.exposed / flow.bytes)
            traffic[None] += seconds * flow.exposed / flow.bytes
        passes = work.accumulation
        exposed = traffic[None]
        exposed += _count_exposed(
            forward + counting, passes + work.counting_passes, traffic["forward"], traffic["first forward"]
        )
        exposed += _count_exposed(both - forward + recomputing, passes, traffic["backward"], traffic["last backward"])
        memory, repeated = self.estimate_memory(work), counting + recomputing
        fits = self.fits(work, hardware)
        return StepCost(work, memory, fits, both + repeated, repeated, sum(traffic.values()), exposed)

    def find_best(self, work: Workload, hardware: Hardware, mfu: float) -> StepCost:
        """Choose the keys that a workload leaves open: the fastest layout that fits, or else the smallest."""
        batches = [work.with_micro_batch(rows) for rows in _list_micro_batches(work)]
        layouts = product(self._list_layouts(work, hardware.per_node), batches)
        works = (self._recompute_enough(replace(batch, parallel=parallel), hardware) for parallel, batch in layouts)
        costs = [self.estimate(each, hardware, mfu) for each in works]
        if fitting := [cost for cost in costs if cost.fits]:  # the formulas cannot tell 1%, so that buys memory
            best = min(map(_rank, fitting))
            costs = [cost for cost in fitting if _rank(cost) <= 1.01 * best]
        return min(costs, key=lambda cost: (cost.memory.total, _rank(cost)))

    def _recompute_enough(self, work: Workload, hardware: Hardware) -> Workload:
        if work.training.gradient_checkpointing is not None or work.training.gradient_checkpointing_layers is not None:
            return work.with_recomputed(work.recomputed)
        if self.fits(none := work.with_recomputed(0), hardware):
            return none
        counts = range(len(work.sizes.dense))
        return work.with_recomputed(
            bisect_left(counts, True, key=lambda n: self.fits(work.with_recomputed(n), hardware))
        )

    def _list_layouts(self, work: Workload, per_node: int) -> list[ParallelConfig]:
        """List the layouts that agree with the config. Raises what train.py would if the model allows none."""
        given, ranks = work.parallel, work.ranks
        given.get_mesh_shape(ranks)
        found = [given.with_defaults()] if ranks == 1 or not given.needs_fsdp else []
        if ranks == 1 or given.strategy == "ddp":
            return found
        whole_nodes = [ranks // size for size in _divisors(ranks)[1:] if size % per_node == 0 or size == ranks]
        # Each offloaded replica would take its room in host memory, which is not estimated.
        for replicas in _keep(given.replicate, [1] if given.cpu_offload else whole_nodes):
            for degree in _keep(given.expert, _divisors(ranks // replicas) if work.sizes.experts_per_token else [1]):
                parallel = replace(given, strategy="fsdp", replicate=replicas, expert=degree)
                try:
                    check_expert_degree(self.model, *parallel.get_mesh_shape(ranks)[1:])
                except UserError as error:
                    problem = error
                    continue
                choices = (
                    _keep(value, (False, True)) for value in (given.reshard_after_forward, given.sync_each_batch)
                )
                found += [replace(parallel, reshard_after_forward=a, sync_each_batch=b) for a, b in product(*choices)]
        if not found:
            raise problem
        return found


def get_usual_mfu(model: Any) -> float:
    return 0.25 if any(weight.ndim > 2 for weight in model.parameters()) else 0.4


def _count_exposed(computing: float, passes: int, in_all: float, in_one: float) -> float:
    """Return the seconds by which passes wait for traffic: some is spread over all of them, and some falls in one."""
    excess = (in_all - computing) / passes
    return (passes - 1) * max(excess, 0) + max(excess + in_one, 0)


def _rank(cost: StepCost) -> float:
    """Order layouts by their time at half the best overlap, with handicaps for what the formulas leave out."""
    work = cost.work
    small_passes = 512 * work.accumulation / work.rank_tokens  # each casts all weights and adds all gradients
    hooks = 2e-4 * work.sharded * len(work.sizes.dense) * work.accumulation  # FSDP's seconds on the host
    dispatch = 0.05 * (work.parallel.get_mesh_shape(work.ranks)[2] > 1)  # waits for the host, and for busy experts
    return (sum(cost.seconds) / 2 + hooks) * (1 + small_passes + dispatch)


def _list_micro_batches(work: Workload) -> Iterator[int]:
    """List the rows of a pass that split a rank's rows most evenly."""
    if work.training.per_device_train_batch_size or not work.training.global_batch_tokens:
        return iter([work.training.micro_batch_rows])
    most = max(MAX_MICRO_TOKENS * work.parallel.context // work.seq_len, 1)
    sizes = {-(-work.rank_rows // passes) for passes in range(1, work.rank_rows + 1)}
    return (rows for rows in sorted(sizes) if rows <= most)


def _keep(given: Any, choices: Iterable[Any]) -> Iterable[Any]:
    return choices if given is None else [given]


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
