"""Printing rows as the model will see them."""

import sys
from itertools import groupby
from pathlib import Path

from llm_foundry.shared.models.tokenizer import load_tokenizer
from llm_foundry.shared.tokens.dataset import IGNORE_INDEX, open_dataset


def show_rows(store: Path, tokenizer_name: str, count: int) -> None:
    """Print a store's first rows. Trained tokens are green on a terminal, and between ⟦ and ⟧ elsewhere."""
    dataset, tokenizer = open_dataset(str(store)), load_tokenizer(tokenizer_name)
    opening, closing = ("\x1b[30;42m", "\x1b[0m") if sys.stdout.isatty() else ("⟦", "⟧")
    for index in range(min(count, len(dataset))):
        row = dataset.arrays(index)
        trained, parts = (row["labels"] != IGNORE_INDEX).tolist(), []
        for is_trained, run in groupby(zip(row["input_ids"].tolist(), trained, strict=True), key=lambda pair: pair[1]):
            text = tokenizer.backend_tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
            text = "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
            parts.append(f"{opening}{text}{closing}" if is_trained else text)
        print(f"--- Row {index}: {sum(trained):,} of {len(trained):,} tokens are trained on\n{''.join(parts)}")
