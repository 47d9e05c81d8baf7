"""Randomness that depends on names or on content alone: not on call order, process or library version."""

import hashlib

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 8


def derive_seed(*names: object) -> int:
    """Return a 63-bit seed for, say, (seed, "epoch", 3). Neighbouring seeds share nothing."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, names)).encode()).digest()[:8], "little") >> 1


def permute(positions: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """Return the items at `positions` of a seeded shuffle of range(size), without building the shuffle.

    A Feistel network permutes the next power of four; values that land past the end go through it again.
    Stored splits and checkpoints rely on these exact values.
    """
    half_bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    keys = [np.uint64(derive_seed(seed, turn)) for turn in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half_bits, values[pending] & half_mask
        for key in keys:
            left, right = right, left ^ (splitmix64(right + key) & half_mask)
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def splitmix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


DRAWS = 1 << 64


def hash_content(content: bytes) -> int:
    """Return a 64-bit hash. Token stores keep these, so the values must never change."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def is_held_out(text: str, share: float, seed: int) -> bool:
    """Tell whether a text is in the share that a seed draws. A smaller share lies inside a larger one."""
    return hash_content(f"{seed}/{text}".encode()) < share * DRAWS
