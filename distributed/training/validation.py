"""Validation during pretraining: the loss and the bits per byte on held-out rows.

Bits per byte are the loss of all targets, divided by their length in UTF-8 bytes. EOS adds loss but no bytes. A
document's first token adds neither, since nothing predicts it.
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from llm_foundry.distributed.dataloader.batches import Collator, RankBatch, prefetch
from llm_foundry.distributed.modeling.objective import Objective, eval_mode
from llm_foundry.shared.models.tokenizer import get_vocab_size
from llm_foundry.shared.tokens.dataset import IGNORE_INDEX, TokenDataset
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.formatting import shorten_paths
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.shared.utils.seeds import derive_seed, permute


@dataclass(frozen=True)
class Validator:
    """Computes the loss on the validation sets, with their rows shared out over the ranks."""

    datasets: Sequence[TokenDataset]
    collator: Collator
    """The one for training, so that the same tokens are left out and masked."""
    micro_rows: int
    max_rows: int | None
    token_bytes: NDArray[np.int64] | None = None
    """Of each id, for bits per byte."""

    def __call__(self, objective: Objective) -> dict[str, float]:
        """Return `eval_loss` and `eval_bits_per_byte` over all sets, and with several, `KEY/NAME` for each."""
        totals = [self.sum_loss(objective, dataset) for dataset in self.datasets]
        by_suffix = {"": [sum(column) for column in zip(*totals, strict=True)]}
        by_suffix |= zip(self._get_suffixes(), totals, strict=True)
        values = {}
        for suffix, (loss, count, size) in by_suffix.items():
            values[f"eval_loss{suffix}"] = loss / max(count, 1)
            if size:
                values[f"eval_bits_per_byte{suffix}"] = loss / math.log(2) / size
        return values

    def _get_suffixes(self) -> list[str]:
        return [f"/{name}" for name in get_short_names(self.datasets)] if len(self.datasets) > 1 else [""]

    def update_summary(self, summary: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
        """Return each set's first and last scores, after a step's `values`. A set with other rows starts anew."""
        updated = {}
        for dataset, name, end in zip(self.datasets, get_short_names(self.datasets), self._get_suffixes(), strict=True):
            scores = {key: values[own] for key in ("loss", "bits_per_byte") if (own := f"eval_{key}{end}") in values}
            last = {"step": values["step"]} | scores
            key = digest([dataset.identity(), len(self.select_rows(dataset)), self.collator.ignored_ids])
            updated[key] = {"name": name, "first": summary.get(key, {}).get("first", last), "last": last}
        return updated

    def select_rows(self, dataset: TokenDataset) -> Sequence[int]:
        if not self.max_rows or self.max_rows >= len(dataset):
            return range(len(dataset))
        # Packed rows are ordered by length, so the first ones would be no fair sample.
        return sorted(permute(np.arange(self.max_rows), len(dataset), derive_seed("validation")).tolist())

    def sum_loss(self, objective: Objective, dataset: TokenDataset) -> list[float]:
        """Return the summed loss, the number of targets, and their bytes, or 0 without `token_bytes`."""
        collate = replace(self.collator, datasets=[dataset], micro_rows=self.micro_rows)
        rows = self.select_rows(dataset)
        world = collate.world
        starts = range(0, len(rows), self.micro_rows * collate.data_ranks)

        def batch_at(start: int) -> RankBatch:
            return collate([(0, row) for row in rows[start : start + starts.step]])

        loss, targets, size = torch.zeros((), dtype=torch.float64, device=world.device), 0, 0
        with eval_mode(objective), show_progress("validation", len(starts), quiet=not world.is_main) as report:
            for number, batch in enumerate(prefetch(batch_at, starts), 1):
                (micro_batch,) = batch.micro_batches
                loss += objective(micro_batch.to(world.device))
                targets += batch.targets
                if self.token_bytes is not None and batch.targets:
                    size += self.token_bytes[micro_batch.targets[micro_batch.targets != IGNORE_INDEX].numpy()].sum()
                report(number)
        return world.sum(float(loss), targets, size)


def describe_losses(values: dict[str, Any]) -> str:
    each = [f"{key.partition('/')[2]} {value:.4f}" for key, value in values.items() if key.startswith("eval_loss/")]
    return f"{values['eval_loss']:.4f}" + (f" ({', '.join(each)})" if each else "")


def describe_scores(entry: dict[str, Any]) -> str:
    """Return one set of `update_summary` as a line for the log."""
    ends = [entry["last"]] if entry["first"]["step"] == entry["last"]["step"] else [entry["first"], entry["last"]]
    keys = [key for key in ("loss", "bits_per_byte") if all(key in end for end in ends)]
    scores = [f"{key.replace('_', ' ')} {' -> '.join(f'{end[key]:.4f}' for end in ends)}" for key in keys]
    return f"{entry['name']}, step {' -> '.join(str(end['step']) for end in ends)}: {', '.join(scores)}"


def get_short_names(datasets: Sequence[TokenDataset]) -> list[str]:
    return shorten_paths([dataset.folder for dataset in datasets])


def count_token_bytes(tokenizer: Any) -> NDArray[np.int64]:
    """Return how many bytes of text each id stands for. Decoding would miscount parts of a character."""
    byte_level = '"ByteLevel"' in json.dumps(json.loads(tokenizer.backend_tokenizer.to_str())["decoder"])
    added, anchor = tokenizer.added_tokens_decoder, tokenizer.tokenize("a")[:1]
    anchor_size = len(tokenizer.convert_tokens_to_string(anchor).encode())
    sizes = np.zeros(get_vocab_size(tokenizer), np.int64)
    for token, number in tokenizer.get_vocab().items():
        if number in added:
            sizes[number] = 0 if added[number].special else len(token.encode())
        elif byte_level:
            sizes[number] = len(token)  # one character for each byte
        elif re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            sizes[number] = 1
        else:  # behind another token, since decoders drop a first token's space
            sizes[number] = len(tokenizer.convert_tokens_to_string([*anchor, token]).encode()) - anchor_size
    return sizes
