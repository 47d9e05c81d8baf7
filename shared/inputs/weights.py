"""`--weights`: each input's share of a mixture."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass

from llm_foundry.shared.utils.errors import UserError

SHARED = "shared"
"""In place of a weight, it joins an input to the one before. Recipes write it for the items of a list."""


@dataclass(frozen=True)
class WeightedInput:
    """The values of `--input` that have one weight between them."""

    specs: list[str]
    share: float


def weight(text: str) -> float | str:
    if text == SHARED:
        return text
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"'{text}' is not a weight above 0. To leave an input out, remove it")
    return float(text)


def weigh_inputs(
    specs: Sequence[str], weights: Sequence[float | str] | None, flag: str = "--input"
) -> list[WeightedInput]:
    """Return a mixture's parts, whose shares add up to 1. There are none without weights, or with a single one."""
    if not weights:
        return []
    if len(weights) != len(specs):
        raise UserError(f"--weights has {len(weights)} value(s), and {flag} has {len(specs)}. Give one for each.")
    if weights[0] == SHARED:
        raise UserError(f"--weights cannot begin with '{SHARED}', which joins an input to the one before it.")
    if twice := [spec for spec in specs if specs.count(spec) > 1]:
        raise UserError(f"{twice[0]} is given twice in {flag}. To repeat it, raise its weight.")
    total = math.fsum(float(each) for each in weights if each != SHARED)
    parts: list[WeightedInput] = []
    for spec, each in zip(specs, weights, strict=True):
        if each != SHARED:
            parts.append(WeightedInput([], float(f"{float(each) / total:.12g}")))  # so that 7 3 is 0.7 0.3
        parts[-1].specs.append(spec)
    return parts if len(parts) > 1 else []
