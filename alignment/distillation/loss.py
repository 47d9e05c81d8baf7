"""The distillation loss, summed over a batch's tokens. With one tokenizer it equals that of TRL's DistillationTrainer.

At each aligned position it is the divergence between the two distributions over groups of tokens (see matching.py).
That leaves open which token of its group the student writes, and what it writes inside one of the teacher's tokens.
A given answer decides that, by cross-entropy. A sampled one cannot, so there the student's probability of the text up
to the next aligned position is lowered if it exceeds the teacher's. Raising it too would spread the student's
probability over all the ways to split that text.

TRL's GOLD is of no use here: its loss for overlapping vocabularies drives a student's new tokens to zero.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss
from torch.utils.checkpoint import checkpoint

from llm_foundry.alignment.distillation.matching import NO_BYTE, UNALIGNED, PairedExample

# At a time. On a CPU, glibc would map each tensor of over 32 MiB anew, and page faults would take most of the time.
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 26}
_SMALLEST = 1e-30  # the probability of a group in which a model has no token


def compute_logits(model: Any, states: Tensor) -> Tensor:
    """Return a model's logits for some of its last hidden states."""
    config = model.config.get_text_config()
    logits: Tensor = model.get_output_embeddings()(states).float()
    for key in ("logit_scale", "output_multiplier", "lm_head_multiplier", "logits_scaling"):
        if scale := getattr(config, key, None):
            logits = logits / scale if key == "logits_scaling" else logits * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits


@dataclass(frozen=True)
class Predictions:
    """A model's pass over a right-padded batch. A position counts through the flattened batch."""

    model: Any
    groups: Tensor
    """Of each row of its output layer."""
    ids: Tensor
    states: Tensor

    def select(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the states that predict the tokens at these positions, and those tokens."""
        return self.states.flatten(0, 1)[positions - 1], self.ids.flatten()[positions]


@dataclass(frozen=True)
class DistillationLoss:
    """The loss's settings. `beta` goes from the forward KL divergence at 0, through the JSD, to the reverse at 1."""

    beta: float
    temperature: float
    first_bytes: Tensor
    """Of each group."""
    on_policy: bool

    def __call__(self, examples: list[PairedExample], student: Predictions, teacher: Predictions) -> Tensor:
        def flatten(rows: list[list[int]], side: Predictions) -> Tensor:
            width = side.ids.shape[1]
            found = [UNALIGNED if at == UNALIGNED else n * width + at for n, row in enumerate(rows) for at in row]
            return torch.tensor(found, dtype=torch.long, device=side.ids.device)

        positions = flatten([each.positions for each in examples], student)
        theirs = flatten([each.teacher_positions for each in examples], teacher)
        is_aligned = theirs != UNALIGNED
        theirs = theirs[is_aligned]
        pairs = (*student.select(positions[is_aligned]), *teacher.select(theirs))
        merging = _unpack([bits for each in examples for bits in each.merging_bytes] or [0] * len(theirs))
        compare = partial(self._compare, student, teacher)
        divergence, own, own_share, target, target_share = self._in_chunks(
            compare, student, merging.to(theirs.device), *pairs
        )
        (inside,) = self._in_chunks(partial(self._score, student), student, *student.select(positions[~is_aligned]))
        if not self.on_policy:
            return divergence.sum() - own.sum() - inside.sum()

        # An unaligned token belongs to the aligned one before it, and so does the choice not to go on with that.
        # Nothing merges at the start of a completion, so the log-share that rolls into another row is 0.
        others = flatten([each.list_unaligned_teacher_positions() for each in examples], teacher)
        (teacher_inside,) = self._in_chunks(partial(self._score, teacher), teacher, *teacher.select(others))
        own = (own + own_share.roll(-1)).index_add(0, is_aligned.cumsum(0)[~is_aligned] - 1, inside)
        target = (target + target_share.roll(-1)).index_add(0, torch.searchsorted(theirs, others) - 1, teacher_inside)
        excess = (own - target).relu() * (student.groups[pairs[1]] == teacher.groups[pairs[3]])
        # Its gradient is the sampled one of the reverse KL divergence, with the log-ratio clipped to between 0 and 1.
        return divergence.sum() + huber_loss(excess, torch.zeros_like(excess), reduction="sum")

    def _in_chunks(self, function: Callable[..., Any], side: Predictions, *columns: Tensor) -> list[Tensor]:
        """Apply a function to a few positions at a time. The backward pass computes their logits again."""
        size = max(1, CHUNK_LOGITS[side.ids.device.type] // len(side.groups))
        chunks = zip(*(column.split(size) for column in columns), strict=True)
        results = [checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks]
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def _compare(self, student: Predictions, teacher: Predictions, merging: Tensor, *columns: Tensor) -> list[Tensor]:
        """Return the divergence over the groups that do not merge, and the rest of `_score_groups` for each model."""
        is_compared = ~merging[:, self.first_bytes]
        own, *own_rest = self._score_groups(student, is_compared, *columns[:2])
        theirs, *their_rest = self._score_groups(teacher, is_compared, *columns[2:])
        if self.beta in (0, 1):
            divergence = _kl(own, theirs) if self.beta else _kl(theirs, own)
        else:
            mixture = torch.logaddexp(own + math.log1p(-self.beta), theirs + math.log(self.beta))
            divergence = self.beta * _kl(theirs, mixture) + (1 - self.beta) * _kl(own, mixture)
        return [divergence, *own_rest, *their_rest]

    def _log_softmax(self, side: Predictions, states: Tensor) -> Tensor:
        return (compute_logits(side.model, states) / self.temperature).log_softmax(-1)

    def _score(self, side: Predictions, states: Tensor, tokens: Tensor) -> tuple[Tensor]:
        return (self._log_softmax(side, states).gather(1, tokens[:, None])[:, 0],)

    def _score_groups(self, side: Predictions, is_compared: Tensor, states: Tensor, tokens: Tensor) -> list[Tensor]:
        """Return log-probabilities: of each group among those compared, of the token in its group, and of all those."""
        scores = self._log_softmax(side, states)
        sums = scores.new_zeros(is_compared.shape).index_add(1, side.groups, scores.exp()) * is_compared
        share = (sums.sum(1, keepdim=True) + _SMALLEST).log()
        within = scores.gather(1, tokens[:, None]) - (sums.gather(1, side.groups[tokens, None]) + _SMALLEST).log()
        return [(sums + _SMALLEST).log() - share, within[:, 0], share[:, 0]]


def _unpack(rows: list[int]) -> Tensor:
    width = NO_BYTE // 8 + 1
    packed = np.frombuffer(b"".join(bits.to_bytes(width, "little") for bits in rows), np.uint8).reshape(-1, width)
    return torch.from_numpy(np.unpackbits(packed, axis=1, bitorder="little")).bool()


def _kl(one: Tensor, other: Tensor) -> Tensor:
    return (one.exp() * (one - other)).sum(-1)
