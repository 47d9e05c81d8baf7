"""Dummy data: rows of random tokens, to try a model and a layout before any data is ready."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_foundry.shared.inputs.slices import Slice
from llm_foundry.shared.stages.manifest import Manifest
from llm_foundry.shared.tokens.dataset import TokenDataset

_ROWS = 1 << 20


class DummyDataset(TokenDataset):
    """A token store whose rows are random, and seeded by their index."""

    def __init__(self, seq_len: int, tokenizer: dict[str, Any]) -> None:
        counts = {"documents": _ROWS, "tokens": _ROWS * seq_len}
        manifest = Manifest(kind="tokens", fingerprint=f"dummy-{seq_len}", seq_len=seq_len, counts=counts)
        super().__init__(Path("dummy data"), manifest | {"tokenizer": tokenizer}, [], Slice())

    def row(self, index: int) -> list[NDArray[Any]]:
        ids = self.manifest["tokenizer"]["vocab_size"]
        return [np.random.default_rng(index).integers(ids, size=self.manifest["seq_len"])]
