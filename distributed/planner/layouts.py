"""The cost model of a parallel layout, and the search for the layout that costs least."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from llm_foundry.distributed.planner.hardware import Hardware
from llm_foundry.distributed.planner.memory import MemoryEstimate, estimate_peak_memory, measure_activations
from llm_foundry.distributed.planner.traffic import list_collectives
from llm_foundry.distributed.planner.workload import Workload
from llm_foundry.distributed.training.parallelize import check_expert_degree
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.utils.errors import FoundryError, UserError, first_line

# The rest is for CUDA, NCCL, fragments, and experts that get more than their share of the tokens.
USABLE_MEMORY = 0.85
MAX_MICRO_TOKENS = 1 << 16


@dataclass(frozen=True)
class StepCost:
    """The memory and time that one step of a workload takes."""

    work: Workload
    memory: MemoryEstimate
    fits: bool
    compute_seconds: float
    """Of a step, like the next two."""
    traffic_seconds: float
    exposed_seconds: float
    """The traffic that computing does not hide, at best."""

    @property
    def seconds(self) -> tuple[float, float]:
        """With the best overlap, and with none."""
        return self.compute_seconds + self.exposed_seconds, self.compute_seconds + self.traffic_seconds


@dataclass(frozen=True)
class CostEstimator:
    """Estimates the cost of a model's workloads on given hardware."""

    model: Any
    """On the meta device, and frozen as `training` says."""
    hardware: Hardware
    flops_per_token: float
    forward_share: float
    """Of those FLOPs: a third, unless weights are frozen."""
    mfu: float
    training: TrainingConfig
    new_tokens: list[int]

    @cached_property
    def _saved(self) -> dict[bool, list[float]]:
        try:
            run = self.model.config, self.training, self.new_tokens
            return {sharded: measure_activations(*run, sharded) for sharded in (False, True)}
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise FoundryError(
                f"This {self.model.config.model_type} does not run without real tensors ({first_line(error)}). "
                "Measure it with train.py --dummy-data."
            ) from None

    def estimate(self, work: Workload) -> StepCost:
        """Estimate one step. Raises what train.py would for a layout that the ranks or the model do not allow."""
        hardware = self.hardware
        check_expert_degree(self.model, *work.parallel.get_mesh_shape(work.ranks)[1:])
        memory = estimate_peak_memory(work, self._saved[work.sharded])
        extra_passes = work.training.gradient_checkpointing + work.counting_passes / work.accumulation
        repeated = 1 + extra_passes * self.forward_share
        compute = work.step_tokens / work.ranks * self.flops_per_token * repeated / (hardware.card.flops * self.mfu)
        speeds = (hardware.node_gbits * 1e9 / 8, hardware.network_gbits * 1e9 / 8)
        seconds = [(flow.kind, flow.seconds(hardware.per_node, *speeds)) for flow in list_collectives(work)]
        traffic = sum(each for _, each in seconds)
        exchange = sum(each for kind, each in seconds if kind == "all_to_all")
        reduce = sum(each for kind, each in seconds if kind == "all_reduce")
        # Nothing hides an all-to-all or Muon's broadcast, and only the last backward pass hides an all-reduce.
        exchange += sum(each for kind, each in seconds if kind == "broadcast")
        exposed = exchange + max(0, traffic - exchange - compute, reduce - compute / work.accumulation * 2 / 3)
        fits = memory.total <= USABLE_MEMORY * hardware.card.gibibytes * 2**30
        return StepCost(work, memory, fits, compute, traffic, exposed)

    def find_best(self, work: Workload) -> StepCost | None:
        """Return the fastest layout and micro-batch that fit on the workload's ranks, at its global batch."""
        costs = []
        for candidate in self._candidates(work):
            with suppress(UserError):
                costs.append(self.estimate(candidate))
        # Small passes leave a GPU idle between kernels. This handicap only orders the candidates.
        fitting = (cost for cost in costs if cost.fits)
        return min(fitting, key=lambda cost: sum(cost.seconds) * (1 + 512 / cost.work.micro_tokens), default=None)

    def _candidates(self, work: Workload) -> Iterator[Workload]:
        ranks, per_node = work.ranks, self.hardware.per_node
        layouts = [ParallelConfig()]
        for shards in (size for size in _divisors(ranks) if size > 1 and (size % per_node == 0 or size == ranks)):
            degrees = _divisors(min(shards, per_node)) if work.sizes.experts_per_token else [1]
            choices = product((False, True), degrees)
            layouts += [ParallelConfig("fsdp", ranks // shards, reshard, expert=degree) for reshard, degree in choices]
        rows, rest = divmod(work.step_tokens, work.seq_len * ranks)
        micro_rows = [size for size in _divisors(rows) if size == 1 or size * work.seq_len <= MAX_MICRO_TOKENS]
        for parallel, size, recompute in product(layouts, [] if rest else micro_rows, (False, True)):
            training = replace(work.training, per_device_train_batch_size=size, gradient_checkpointing=recompute)
            yield replace(work, parallel=parallel, training=training)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
