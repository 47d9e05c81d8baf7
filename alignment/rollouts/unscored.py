"""A completion that a reward could not score comes last in its group.

TRL counts a missing reward as 0 in a sum, which beats any negative score. A policy would learn to be unscorable.
"""

import math

import torch

FAILED = -math.inf
"""In place of a reward, for a completion that is too long or that caused an error. NaN is "nothing to say"."""


def rank_unscored_last(rewards: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Give such completions less than their group's worst, in every reward. Takes (groups, completions, rewards).

    What stays NaN is left out by TRL: a group without a scored completion, a completion about which no reward has
    anything to say, and a reward that has nothing to say about a whole group.
    """
    scored, signs = rewards.isfinite(), torch.where(weights < 0, -1.0, 1.0)
    lacking = ~scored & scored.any(1, keepdim=True) & scored.any(2, keepdim=True)
    unscored = (((rewards == FAILED) | lacking) & (weights != 0)).any(2, keepdim=True)
    usable, gains = scored & ~unscored, rewards * signs
    worst = gains.masked_fill(~usable, math.inf).amin(1, keepdim=True)
    best = gains.masked_fill(~usable, -math.inf).amax(1, keepdim=True)
    # The gap is on the rewards' own scale, so that it does not drown the differences among the others.
    spread = (best - worst).nan_to_num(0.0, 0.0, 0.0)
    gap = torch.where((spread * weights).any(2, keepdim=True), spread / 2, 1.0)
    ranked = torch.where(unscored, (worst - gap) * signs, rewards)
    return ranked.masked_fill(~ranked.isfinite(), math.nan)
