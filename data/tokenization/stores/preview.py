"""Printing rows as the model will see them."""

import sys
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from llm_foundry.shared.models.tokenizer import load_tokenizer
from llm_foundry.shared.tokens.dataset import IGNORE_INDEX, TokenDataset, open_dataset


def _count_rows(dataset: TokenDataset, records: int) -> int:
    """Return how many rows to show, so that the last conversation has all of its examples."""
    rows = min(records, len(dataset))
    if dataset.manifest["counts"].get("split_by_answer"):
        keys = (key for shard in dataset.shards if shard.keys for key in shard.keys.read(0, shard.documents))
        rows = sum(len(list(run)) for _, run in islice(groupby(keys), records))
    return rows


def mark_trained(backend: Any, ids: list[int], trained: list[bool], color: bool = False) -> str:
    """Decode ids. Trained tokens are between ⟦ and ⟧, or with `color` green."""
    opening, closing = ("\x1b[30;42m", "\x1b[0m") if color else ("⟦", "⟧")
    parts = []
    for is_trained, run in groupby(zip(ids, trained, strict=True), key=lambda pair: pair[1]):
        text = backend.decode([token for token, _ in run], skip_special_tokens=False)
        text = "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
        parts.append(f"{opening}{text}{closing}" if is_trained else text)
    return "".join(parts)


def show_rows(store: Path, tokenizer_name: str, count: int) -> None:
    """Print the rows of a store's first records."""
    dataset, tokenizer = open_dataset(str(store)), load_tokenizer(tokenizer_name)
    for index in range(_count_rows(dataset, count)):
        row = dataset.arrays(index)
        trained = (row["labels"] != IGNORE_INDEX).tolist()
        text = mark_trained(tokenizer.backend_tokenizer, row["input_ids"].tolist(), trained, sys.stdout.isatty())
        print(f"--- Row {index}: {sum(trained):,} of {len(trained):,} tokens are trained on\n{text}")
