"""Models and batches for the check: the shipped configs on a GPU, and shrunk ones on a CPU."""

from typing import Any

import numpy as np
import torch

from llm_foundry.distributed.dataloader.batches import MicroBatch, RankBatch
from llm_foundry.distributed.modeling.architecture import build_model_config
from llm_foundry.distributed.modeling.kernel_selection import DeviceInfo, list_operations
from llm_foundry.distributed.training.build import build_objective
from llm_foundry.distributed.training.loop import StepRunner
from llm_foundry.distributed.training.optimizer import ShardedOptimizer
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.tokens.dataset import IGNORE_INDEX
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.config import build, read_config
from llm_foundry.shared.utils.install import ROOT

FP8_RECIPES = ("tensorwise", "rowwise")
_ONE_OF_EACH = {"layer_types": ["linear_attention", "full_attention"]}
# Two layers at the config's own widths.
SHALLOW: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("llama-1b", {}),
    "windowed": ("llama-1b", {"model_type": "mistral", "sliding_window": 24}),
    "experts": ("qwen3-moe-30b", {"num_experts": 16, "router_aux_loss_coef": 0.0}),
    "Gated DeltaNet": ("qwen3.5-530m", _ONE_OF_EACH),
    "Mamba-2": ("granite-hybrid-330m", _ONE_OF_EACH),
}
_HYBRIDS = ("qwen3.5-530m", "granite-hybrid-330m")
_TINY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_TINY |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_intermediate_size"), 64)
_TINY |= dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads"), 4)
_TINY |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "mamba_d_state"), 16)


def on_gpu(world: World) -> bool:
    return world.device.type == "cuda"


def _read_shipped(config: str) -> dict[str, Any]:
    return read_config(ROOT / f"distributed/configs/{config}.toml")


def load_config(config: str, world: World, **changes: Any) -> Any:
    section = _read_shipped(config)["model"] | changes
    if not on_gpu(world):
        section |= {key: size for key, size in _TINY.items() if key in section}
        section |= _ONE_OF_EACH if config in _HYBRIDS else {}
    return build_model_config(section, 32_000 if on_gpu(world) else 256, None)


def load_settings(config: str, **changes: Any) -> tuple[TrainingConfig, ParallelConfig]:
    shipped = _read_shipped(config)
    training = build(TrainingConfig, shipped["training"] | changes, config)
    return training, build(ParallelConfig, shipped.get("parallel", {}), config)


def load_shallow_config(name: str, world: World) -> Any:
    config, changes = SHALLOW[name]
    return load_config(config, world, num_hidden_layers=2, **changes)


def get_compile_backend(world: World) -> str:
    return "inductor" if on_gpu(world) else "aot_eager"  # a CPU need not have a C++ compiler


def get_fp8_settings(recipe: str, world: World) -> dict[str, Any]:
    return {"fp8": recipe} | ({} if on_gpu(world) else {"fp8_emulate": True, "fp8_min_features": 16})


def find_fp8_obstacle(recipe: str, world: World) -> str | None:
    machine, training = DeviceInfo.detect(world.device, True), TrainingConfig(**get_fp8_settings(recipe, world))
    operation = list_operations(build_empty_model(load_shallow_config("dense", world)), training, machine)["fp8"]
    return operation.try_kernel(operation.candidates[0], machine).obstacle


def build_learner(model: Any, training: TrainingConfig, layout: ParallelLayout, example: MicroBatch) -> StepRunner:
    objective = build_objective(model, training, layout, None)
    wrapped = layout.wrap(objective, example.to(layout.world.device))
    optimizer = ShardedOptimizer(objective.model, training, layout)
    return StepRunner(training, training.max_steps or 1, layout, objective, wrapped, optimizer)


def describe_kernels(learner: StepRunner) -> str:
    return ", ".join(f"{key}: {kernel}" for key, kernel in learner.objective.kernel_names.items())


def make_micro_batch(seed: int, vocabulary: int, rows: int, lengths: list[int]) -> MicroBatch:
    """Rows that each hold documents of these lengths. The ids follow Zipf's law, so there is something to learn."""
    ids = torch.from_numpy(np.random.default_rng(seed).zipf(1.2, (rows, sum(lengths))) % vocabulary)
    positions = torch.cat([torch.arange(length) for length in lengths]).repeat(rows, 1)
    targets = ids.roll(-1, 1).masked_fill(positions.roll(-1, 1) == 0, IGNORE_INDEX)
    return MicroBatch.from_tensors(ids, positions, targets)


def make_batch(micro_batches: list[MicroBatch], world: World) -> RankBatch:
    tokens = sum(each.input_ids.numel() for each in micro_batches)
    targets = sum(int((each.targets != IGNORE_INDEX).sum()) for each in micro_batches)
    pinned = [each.map(torch.Tensor.pin_memory) for each in micro_batches] if on_gpu(world) else micro_batches
    return RankBatch(pinned, tokens, targets)
