"""Supervised fine-tuning, on the assistant's turns unless told otherwise."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from datasets import concatenate_datasets
from trl import SFTConfig, SFTTrainer

from llm_foundry.alignment.preprocessing.conversations import ConversationEncoder
from llm_foundry.alignment.preprocessing.prepare import InputExamples
from llm_foundry.alignment.preprocessing.sources import open_token_stores
from llm_foundry.alignment.run_config import PostTrainingConfig
from llm_foundry.alignment.training.method import TrainingMethod
from llm_foundry.alignment.training.mixture import MixtureSampler
from llm_foundry.alignment.training.padding_free import refuse_leaks
from llm_foundry.alignment.training.trainer_mixin import CheckpointingMixin
from llm_foundry.shared.tokens.dataset import IGNORE_INDEX
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log


class SftTrainer(CheckpointingMixin, SFTTrainer):
    """TRL's SFTTrainer with our checkpoints and validation, and a check that packed rows do not leak."""

    library_methods = (*CheckpointingMixin.library_methods, "_prepare_dataset")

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

    def get_eval_weights(self, inputs: Any) -> dict[str, float]:
        return {"examples": int((inputs["labels"][:, 1:] != IGNORE_INDEX).sum())}  # all its figures are per token


class MixtureTrainer(SftTrainer):
    """SFT on several inputs with weights. Each is packed by itself, so that its rows can be drawn at its own rate."""

    train_dataset: Any

    def __init__(self, shares: list[float], train_dataset: list[InputExamples], **parts: Any) -> None:
        first, *others = train_dataset
        super().__init__(train_dataset=first.rows, **parts)
        args, inputs = self.args, [replace(first, rows=self.train_dataset)]
        for each in others:
            rows = self._prepare_dataset(each.rows, self.processing_class, args, args.packing, None, "train")
            inputs.append(replace(each, rows=rows))
        self.train_dataset = concatenate_datasets([each.rows for each in inputs])
        seed = args.seed if args.data_seed is None else args.data_seed
        self._sampler = MixtureSampler(inputs, shares, self.global_batch, seed)

    @classmethod
    def check_library(cls, *more: str) -> None:
        SftTrainer.check_library("_get_train_sampler", "_run_epoch", *more)

    def _get_train_sampler(self, *_: Any) -> Any:
        return self._sampler

    def _run_epoch(self, *, epoch: int, **named: Any) -> None:
        self._sampler.epoch = epoch  # set_epoch does not get through a loader that is both sharded and resumed
        super()._run_epoch(epoch=epoch, **named)

    def _prepare_for_training(self, max_steps: int, *arguments: Any, **named: Any) -> Any:
        for each in self._sampler.summarize(max_steps):
            given = f"{each['trained_tokens']:,} trained tokens ({each['share']:.1%}), {each['epochs']:.2f} epochs"
            log.info(f"{each['name']}: {given}")
        return super()._prepare_for_training(max_steps, *arguments, **named)

    def summarize_data(self) -> dict[str, Any]:
        return {"mixture": self._sampler.summarize(self.state.global_step)}


class SftMethod(TrainingMethod):
    """SFT's settings and its conversation encoder."""

    config_class, trainer_class = SFTConfig, SftTrainer
    defaults: ClassVar = {"learning_rate": 3e-4, "assistant_only_loss": True}
    own_keys: ClassVar = TrainingMethod.own_keys | {"assistant_only_loss": bool}

    def __init__(self, config: PostTrainingConfig) -> None:
        super().__init__(config)
        if self.training.get("packing_strategy") == "wrapped":
            raise UserError('training.packing_strategy "wrapped" would let one conversation see another. Use "bfd".')
        self.shares = [each.share for each in config.mixture]
        if self.shares and self.training.get("train_sampling_strategy", "random") != "random":
            raise UserError("--weights decides the order of the examples. Remove training.train_sampling_strategy.")
        if any(store.packed for store in open_token_stores(config.reading.input).values()):
            self.training.setdefault("packing", True)
        options = (self.resolve_length("max_length"), config.truncates, self.training["assistant_only_loss"])
        self.encoder = ConversationEncoder(self.base, *options, template_options=self.template_options)

    def settings(self, stored: Any) -> dict[str, Any]:
        return super().settings(stored) | ({"weights": self.shares} if self.shares else {})

    def create_trainer(self, parts: dict[str, Any], world: World, scratch: Path) -> CheckpointingMixin:
        return MixtureTrainer(self.shares, **parts) if self.shares else SftTrainer(**parts)

    @property
    def trains_embeddings(self) -> bool:
        return bool((self.config.lora or {}).get("train_embeddings", self.base.is_new_to_chat))
