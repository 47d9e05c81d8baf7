"""Holding out by content: a document's side depends on what it says and on a seed, and not on its place."""

import hashlib

DRAWS = 1 << 64


def hash_content(content: bytes) -> int:
    """Return a 64-bit hash. Token stores keep these, so the values must never change."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def is_held_out(text: str, share: float, seed: int) -> bool:
    """Tell whether a text is in the share that a seed draws. A smaller share lies inside a larger one."""
    return hash_content(f"{seed}/{text}".encode()) < share * DRAWS
