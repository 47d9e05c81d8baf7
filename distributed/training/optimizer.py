"""AdamW, or Muon with AdamW. State is named by parameter, so that a checkpoint can be checked and resharded."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from llm_foundry.distributed.parallel.layout import Layout, blocks_of, local
from llm_foundry.distributed.training.config import Training
from llm_foundry.distributed.training.muon import Muon


def undecayed(model: Any) -> set[str]:
    """Return the names of embeddings, biases and norms."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    return {
        name
        for name, weight in model.named_parameters()
        if weight.ndim < 2 or id(weight) in embeddings or name.endswith("bias") or "norm" in name.lower()
    }


def hidden_matrices(model: Any) -> set[str]:
    """Return the names of the matrices inside the model's layers, which leaves out the output layer."""
    inside = {id(weight) for block in blocks_of(model) for weight in block.parameters()}
    return {name for name, weight in model.named_parameters() if id(weight) in inside} - undecayed(model)


class Optimizer:
    def __init__(self, model: Any, training: Training, layout: Layout) -> None:
        self._training = training
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._all = list(weights.values())
        for_muon, exempt = hidden_matrices(model) if training.optim == "muon" else set(), undecayed(model)
        self._muon = Muon({name: weights[name] for name in weights if name in for_muon}, training.weight_decay, layout)
        self._for_adamw = {name: weight for name, weight in weights.items() if name not in for_muon}
        groups: list[dict[str, Any]] = [{"params": []}, {"params": [], "weight_decay": 0}]
        for name, weight in self._for_adamw.items():
            groups[name in exempt]["params"].append(weight)
        betas = (training.adam_beta1, training.adam_beta2)
        self._adamw = torch.optim.AdamW(groups, 0, betas, training.adam_epsilon, training.weight_decay, fused=True)
        # torch makes state at the first step. A checkpoint fills only what exists, so it is made here.
        for weight in self._for_adamw.values():
            self._adamw.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def state(self) -> dict[str, Tensor]:
        """Return the live state tensors. Rates and other settings always come from the config."""
        state = {f"{name}.momentum": value for name, value in self._muon.momentum.items()}
        for name, weight in self._for_adamw.items():
            state |= {f"{name}.{key}": value for key, value in self._adamw.state[weight].items()}
        return state

    def rates(self, factor: float) -> dict[str, float]:
        muon = {"muon_learning_rate": self._training.muon_learning_rate * factor} if self._muon.momentum else {}
        return {"learning_rate": self._training.learning_rate * factor} | muon

    def step(self, step: int, rate_factor: float) -> float:
        """Clip, update and clear the gradients, and return their norm.

        All ranks get the same norm. So if it is not finite, all of them leave the weights as they are.
        """
        grads = [weight.grad for weight in self._all if weight.grad is not None]
        total = nn.utils.get_total_norm(grads)
        norm = float(total.full_tensor() if isinstance(total, DTensor) else total)
        if math.isfinite(norm):
            if 0 < self._training.max_grad_norm < norm:
                torch._foreach_mul_([local(grad) for grad in grads], self._training.max_grad_norm / (norm + 1e-6))
            for group in self._adamw.param_groups:
                group["lr"] = self._training.learning_rate * rate_factor
            self._adamw.step()
            self._muon.step(step, self._training.muon_learning_rate * rate_factor)
        for weight in self._all:
            weight.grad = None
        return norm
