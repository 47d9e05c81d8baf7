"""Supervised fine-tuning, on the assistant's turns unless told otherwise."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from datasets import Dataset, concatenate_datasets
from trl import SFTConfig, SFTTrainer

from llm_foundry.alignment.feeding.conversations import Conversations
from llm_foundry.alignment.feeding.sources import token_stores
from llm_foundry.alignment.training.config import RunConfig
from llm_foundry.alignment.training.loop import Harnessed
from llm_foundry.alignment.training.method import Method
from llm_foundry.alignment.training.unpadded import refuse_leaks
from llm_foundry.shared.errors import UserError
from llm_foundry.shared.tokens.dataset import NOT_TRAINED
from llm_foundry.shared.world import World


class SftTrainer(Harnessed, SFTTrainer):
    def _prepare_dataset(self, dataset: Any, tokenizer: Any, args: Any, packing: bool, *rest: Any) -> Any:
        return SFTTrainer._prepare_dataset(self, dataset, tokenizer, args, True, *rest) if packing else dataset

    def check_model(self) -> None:
        def scores_of_second(first: list[int], second: list[int]) -> torch.Tensor:
            row = {"input_ids": first + second, "seq_lengths": [len(first), len(second)]}
            batch = self._prepare_inputs(self.data_collator([row]))
            scores: torch.Tensor = self.model(**batch, fused_lm_head=True).log_probs
            return scores[0, len(first) : len(first + second) - 1]

        if self.args.packing or self.args.eval_packing or self.args.padding_free:
            refuse_leaks(self, scores_of_second, "padding_free" if self.args.padding_free else "packing")

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Fill the ranks' last batch with rows that have no labels. accelerate would repeat the first ones."""
        rows, ranks = self.eval_dataset, self.args.world_size
        if ranks > 1 and (missing := -len(rows) % (ranks * self.args.per_device_eval_batch_size)):
            blank = rows[0] | {"labels": [NOT_TRAINED] * len(rows[0]["labels"])}
            rows = concatenate_datasets([rows, Dataset.from_list([blank] * missing, rows.features)])
        return super().get_eval_dataloader(rows)

    def evaluation_loop(self, *arguments: Any, **named: Any) -> Any:
        """Give the loss per token. Trainer's mean of the batches' means moves with the batch size and the ranks."""
        self._held_out_loss, self._held_out_targets = 0.0, 0
        output = super().evaluation_loop(*arguments, **named)
        loss, targets = self.harness.world.sum(self._held_out_loss, self._held_out_targets)
        output.metrics["eval_loss"] = loss / targets
        return output

    def prediction_step(self, model: Any, inputs: dict[str, Any], *arguments: Any, **named: Any) -> Any:
        targets = int((inputs["labels"][:, 1:] != NOT_TRAINED).sum())
        result = super().prediction_step(model, inputs, *arguments, **named)
        self._held_out_loss += result[0].item() * targets if targets else 0.0  # a mean of none may be NaN
        self._held_out_targets += targets
        return result


class Sft(Method):
    name = "sft"
    config_class = SFTConfig
    defaults: ClassVar = {"learning_rate": 3e-4, "assistant_only_loss": True}
    own_keys: ClassVar = {"assistant_only_loss": bool}

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        if self.training.get("packing_strategy") == "wrapped":
            raise UserError('training.packing_strategy "wrapped" would let one conversation see another. Use "bfd".')
        if any(store.packed for store in token_stores(config.reading.input).values()):
            self.training.setdefault("packing", True)
        length, truncates = self.limit("max_length"), config.overlong == "truncate"
        self.encoder = Conversations(self.base, length, truncates, self.training["assistant_only_loss"])

    @property
    def trains_embeddings(self) -> bool:
        return bool((self.config.lora or {}).get("train_embeddings", self.base.is_new_to_chat))

    def trainer(self, parts: dict[str, Any], world: World, scratch: Path) -> Harnessed:
        return SftTrainer(**parts)
