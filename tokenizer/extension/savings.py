"""What an extension does to held-out text: the tokens saved in the new language, and those kept in the old ones.

The held-out passages are a tenth of the sample, and about 1 MiB at most. The table goes up to four times --add.
"""

from collections import Counter
from typing import Any

from llm_foundry.shared.utils.formatting import format_markdown_table

SAVINGS_COLUMNS = {
    "added_tokens": "Tokens added",
    "tokens_saved_percent": "Tokens saved, %",
    "last_token_frequency": "Occurrences of the last one",
    "replay_tokens_kept_percent": "Old languages' tokens kept, %",
}


class SavingsMeter:
    """Compares tokenizers with the original one."""

    def __init__(self, original: Any, texts: list[str], replay: list[str]) -> None:
        self._texts, self._replay = texts, replay
        self._length, self._replay_tokens = self._count_tokens(original), self._locate_replay_tokens(original)

    def measure(self, backend: Any) -> dict[str, float]:
        shares = {"tokens_saved_percent": 1 - self._count_tokens(backend) / max(self._length, 1)}
        if self._replay_tokens:
            kept = self._replay_tokens & self._locate_replay_tokens(backend)
            shares["replay_tokens_kept_percent"] = kept.total() / self._replay_tokens.total()
        return {name: round(100 * share, 2) for name, share in shares.items()}

    def _count_tokens(self, backend: Any) -> int:
        return sum(map(len, backend.encode_batch_fast(self._texts, add_special_tokens=False)))

    def _locate_replay_tokens(self, backend: Any) -> Counter[tuple[int, int, int]]:
        encodings = enumerate(backend.encode_batch(self._replay, add_special_tokens=False))
        return Counter(
            (text, start, number)
            for text, each in encodings
            for number, (start, _) in zip(each.ids, each.offsets, strict=True)
        )


def tabulate_savings(rows: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """Return the head and the cells of the manifest's `savings`."""
    columns = [name for name in SAVINGS_COLUMNS if name in rows[0]]
    cells = [[format(row[name], ".2f" if name.endswith("percent") else ",") for name in columns] for row in rows]
    return [SAVINGS_COLUMNS[name] for name in columns], cells


def format_savings(rows: list[dict[str, Any]]) -> str:
    return format_markdown_table(*tabulate_savings(rows), pad=True)
