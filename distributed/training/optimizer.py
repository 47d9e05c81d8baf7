"""The optimizer, with its state named by parameter so that a checkpoint can be checked and resharded."""

from typing import Any

import torch
from torch import Tensor, nn

from llm_foundry.distributed.training.config import Training


def undecayed(model: Any) -> set[str]:
    """Return the names of embeddings, biases and norms."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    return {
        name
        for name, weight in model.named_parameters()
        if weight.ndim < 2
        or id(weight) in embeddings
        or name.endswith("bias")
        or "norm" in name.split(".")[-2:][0].lower()
    }


class Optimizer:
    def __init__(self, model: Any, training: Training) -> None:
        self._training = training
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        exempt = undecayed(model)
        groups = [
            {
                "params": [weight for name, weight in self._weights.items() if (name in exempt) == (decay is None)],
                "weight_decay": decay or 0,
            }
            for decay in (training.weight_decay, None)
        ]
        betas = (training.adam_beta1, training.adam_beta2)
        self._adamw = torch.optim.AdamW(groups, betas=betas, eps=training.adam_epsilon, fused=True)
        # torch makes state at the first step. A checkpoint fills only what exists, so it is made here.
        for weight in self._weights.values():
            self._adamw.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def state(self) -> dict[str, Tensor]:
        """Return the live state tensors. Rates and other settings always come from the config."""
        return {
            f"{name}.{key}": value
            for name, weight in self._weights.items()
            for key, value in self._adamw.state[weight].items()
        }

    def step(self, rate_factor: float) -> float:
        """Clip, update and clear the gradients. Returns their norm; if it is not finite, nothing is updated."""
        weights = [weight for weight in self._weights.values() if weight.grad is not None]
        norm = nn.utils.get_total_norm([weight.grad for weight in weights])
        if norm.isfinite():
            if 0 < self._training.max_grad_norm < norm:
                nn.utils.clip_grads_with_norm_(weights, self._training.max_grad_norm, norm)
            for group in self._adamw.param_groups:
                group["lr"] = self._training.learning_rate * rate_factor
            self._adamw.step()
        self._adamw.zero_grad()
        return float(norm)
