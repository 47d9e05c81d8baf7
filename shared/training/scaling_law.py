"""The scaling law for repeated data of Muennighoff et al. (2023, arXiv 2305.16264), and the file that holds a fit.

Parameters are all of a model's, with the embedding and the output layer, and a tied pair once: `num_parameters()` in
transformers. Of a model with experts, they are the active ones. The loss is in nats per token of held-out text.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llm_foundry.shared.utils.config import build, read_config
from llm_foundry.shared.utils.errors import UserError

LADDER_FILE = "ladder.json"
LADDER_FORMAT = {"format": "ladder", "version": 1}


@dataclass(frozen=True)
class ScalingLaw:
    """loss = E + (A / parameters^alpha + B / tokens^beta)^gamma. Repeated tokens and excess parameters count less."""

    E: float
    A: float
    alpha: float
    B: float
    beta: float
    rd_star: float
    """R*_D. Endless epochs are worth 1 + rd_star times the unique tokens."""
    rn_star: float
    """R*_N. An endless model is worth 1 + rn_star times the one that is compute-optimal for the unique tokens."""
    gamma: float = 1.0
    """Below 1, a larger model gains more from the same tokens, which a plain sum cannot express."""

    def predict_loss(self, parameters: ArrayLike, tokens: ArrayLike, unique_tokens: ArrayLike) -> NDArray[np.float64]:
        """Return the loss after training on `tokens`, drawn from `unique_tokens`. The arguments broadcast."""
        parameters, tokens = np.asarray(parameters, float), np.asarray(tokens, float)
        seen = np.minimum(np.asarray(unique_tokens, float), tokens)
        needed = np.minimum(parameters, self.get_optimal_parameters(seen))
        size, data = _discount(parameters, needed, self.rn_star), _discount(tokens, seen, self.rd_star)
        return np.asarray(self.E + (self.A / size**self.alpha + self.B / data**self.beta) ** self.gamma)

    def get_optimal_parameters(self, tokens: ArrayLike) -> NDArray[np.float64]:
        """Return the size for which one epoch of `tokens` is compute-optimal."""
        ratio = self.alpha * self.A / (self.beta * self.B)
        return np.asarray((ratio * np.asarray(tokens, float) ** self.beta) ** (1 / self.alpha))


def _discount(total: NDArray[np.float64], first: NDArray[np.float64], constant: float) -> NDArray[np.float64]:
    """Return what `total` is worth, if each repetition of `first` is worth less than the one before."""
    return np.asarray(first * (1 - constant * np.expm1((1 - total / first) / constant)))


# Fitted on C4 with GPT-2's tokenizer, from 7 million to 9 billion parameters.
PUBLISHED_LAW = ScalingLaw(
    E=1.869144, A=520.8250, alpha=0.3526596, B=1487.716, beta=0.3526596, rd_star=15.387756, rn_star=5.309743
)


def read_ladder(path: Path) -> tuple[ScalingLaw, dict[str, Any]]:
    """Return the "law" of a ladder.json and all that the file holds, given it or its folder."""
    path = path / LADDER_FILE if path.is_dir() else path
    ladder = read_config(path)
    if ladder.get("format") != LADDER_FORMAT["format"]:
        raise UserError(f"{path} is no ladder. Give the {LADDER_FILE} that a ladder's fit wrote.")
    if ladder.get("version") != LADDER_FORMAT["version"]:
        raise UserError(f"{path} has version {ladder.get('version')}, and needs a newer LLM Foundry.")
    law = build(ScalingLaw, ladder.get("law"), f"{path}: law")
    for key, value in asdict(law).items():
        if value < 0 or (value == 0 and key != "E"):
            raise UserError(f"{path}: law: {key} must be above 0, not {value}. Fit the ladder again.")
    return law, ladder
