"""The optimizer: AdamW, or Muon with AdamW. State is named by parameter, so that a checkpoint can be resharded."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from llm_foundry.distributed.modeling.architecture import get_blocks
from llm_foundry.distributed.modeling.width import get_width_ratios
from llm_foundry.distributed.parallel.shards import to_local, unwrap
from llm_foundry.distributed.training.muon import Muon
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.models.checkpoints import LORA


def get_no_decay_names(model: Any) -> set[str]:
    """Return the names of embeddings, biases and norms."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    embeddings = {id(weight) for table in tables for weight in table.parameters()}
    weights = dict(model.named_parameters())
    by_shape = {name for name, weight in weights.items() if weight.ndim < 2 or id(weight) in embeddings}
    return by_shape | {name for name in weights if name.endswith("bias") or "norm" in name.lower()}


def get_hidden_matrix_names(model: Any) -> set[str]:
    """Return the names of the matrices inside the model's layers, without the output layer and LoRA's."""
    inside = {id(weight) for block in get_blocks(model) for weight in block.parameters()}
    names = {name for name, weight in model.named_parameters() if id(weight) in inside and not name.endswith(LORA)}
    return names - get_no_decay_names(model)


class ShardedOptimizer:
    """Updates each rank's own shards, and decides on the device whether to clip or skip."""

    def __init__(self, model: Any, training: TrainingConfig, layout: ParallelLayout) -> None:
        self._training, self._layout = training, layout
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._all = list(weights.values())
        for_muon = get_hidden_matrix_names(model) if training.optim == "muon" else set()
        no_decay, ratios = get_no_decay_names(model), get_width_ratios(model, training.base_width)
        matrices = {name: weight for name, weight in weights.items() if name in for_muon}
        self._muon = Muon(matrices, training.weight_decay, layout, bool(training.bf16))
        self._for_adamw = {name: weight for name, weight in weights.items() if name not in for_muon}
        self._adamw_state: dict[str, dict[str, Tensor]] = {}
        self._groups: dict[tuple[float, float], list[str]] = defaultdict(list)
        for name, weight in self._for_adamw.items():
            self._groups[0 if name in no_decay else training.weight_decay, ratios.get(name, 1)].append(name)
            moments = {key: torch.zeros_like(unwrap(weight)) for key in ("exp_avg", "exp_avg_sq")}
            self._adamw_state[name] = moments | {"step": torch.zeros((), device=weight.device)}

    def state(self) -> dict[str, Tensor]:
        """Return the live state tensors. Rates and other settings always come from the config."""
        state = {f"{name}.momentum": value for name, value in self._muon.momentum.items()}
        return state | {f"{name}.{key}": value for name, own in self._adamw_state.items() for key, value in own.items()}

    def get_rates(self, factor: float) -> dict[str, float]:
        muon = {"muon_learning_rate": self._training.muon_learning_rate * factor} if self._muon.momentum else {}
        return {"learning_rate": self._training.learning_rate * factor} | muon

    @torch.no_grad()
    def step(self, step: int, rate_factor: float) -> Tensor:
        """Clip, update and clear the gradients, and return their norm.

        All ranks get the same norm. So if it is not finite, all of them leave the weights and the state as they are.
        """
        training, norm = self._training, self._layout.finish_gradients(self._all)
        clip_divisor = ((norm + 1e-6) / (training.max_grad_norm or torch.inf)).clamp(min=1)
        finite = norm.isfinite()
        for (decay, ratio), names in self._groups.items():
            # AdamW shrinks a weight by rate x decay, which must not change with the width.
            self._adamw(names, training.learning_rate * rate_factor / ratio, decay * ratio, clip_divisor, finite)
        self._muon.step(step, training.muon_learning_rate * rate_factor, clip_divisor, finite)
        self._layout.clear_gradients(self._all)
        return norm

    def _adamw(self, names: list[str], rate: float, decay: float, clip_divisor: Tensor, finite: Tensor) -> None:
        training = self._training
        grads = {name: grad for name in names if (grad := self._for_adamw[name].grad) is not None}

        def state(key: str) -> list[Tensor]:
            return [to_local(self._adamw_state[name][key]) for name in grads]

        adamw(
            params=[to_local(self._for_adamw[name]) for name in grads],
            grads=[to_local(grad) for grad in grads.values()],
            exp_avgs=state("exp_avg"),
            exp_avg_sqs=state("exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=state("step"),
            fused=True,
            grad_scale=clip_divisor,
            found_inf=(~finite).float(),
            amsgrad=False,
            beta1=training.adam_beta1,
            beta2=training.adam_beta2,
            lr=rate,
            weight_decay=decay,
            eps=training.adam_epsilon,
            maximize=False,
        )
