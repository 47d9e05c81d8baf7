"""Direct preference optimisation."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from trl import DPOConfig, DPOTrainer
from trl.trainer import dpo_trainer

from llm_foundry.alignment.base_model import BaseModel
from llm_foundry.alignment.preprocessing.pairs import DpoPairEncoder
from llm_foundry.alignment.run_config import PostTrainingConfig
from llm_foundry.alignment.training.fsdp import load_shards, shard_references_by_layer
from llm_foundry.alignment.training.method import TrainingMethod
from llm_foundry.alignment.training.padding_free import refuse_leaks, skip_padding
from llm_foundry.alignment.training.trainer_mixin import CheckpointingMixin
from llm_foundry.shared.models.tokenizer import hash_vocabulary
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest

_BATCH_LEVEL_LOSSES = {"sft", "aot", "aot_unpaired"}  # which are no mean over its pairs


class DpoTrainer(CheckpointingMixin, DPOTrainer):
    """TRL's DPOTrainer with our checkpoints, validation and padding-free batches."""

    library_methods = (*CheckpointingMixin.library_methods, "_prepare_dataset")
    skips_padding = False
    monitored_name, max_rise = "loss per token of the chosen answers", 2.0

    def get_monitored_value(self, inputs: Any, loss: torch.Tensor) -> tuple[Any, Any]:
        """Monitor the chosen answers' loss. DPO's own may be bounded, and falls even as a model forgets to write."""
        chosen, _ = inputs["completion_mask"].chunk(2)
        return -self._metrics["train"]["logps/chosen"][-1] * len(chosen), chosen.sum()

    def get_eval_batch_size(self) -> int:
        return 1 if _BATCH_LEVEL_LOSSES.intersection(self.loss_types) else super().get_eval_batch_size()

    def get_eval_weights(self, inputs: Any) -> dict[str, float]:
        chosen, rejected = (int(side.sum()) for side in inputs["completion_mask"][:, 1:].chunk(2))
        weights = {"examples": len(inputs["input_ids"]) // 2, "entropy": chosen + rejected, "logits/rejected": rejected}
        return weights | dict.fromkeys(("logits/chosen", "mean_token_accuracy"), chosen)

    def check_model(self) -> None:
        def scores_of_second(first: list[int], second: list[int]) -> torch.Tensor:
            ids = torch.tensor([first, second], device=self.args.device)
            found = self.model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, fused_lm_head=True)
            return cast(torch.Tensor, found.log_probs[1])

        if self.skips_padding:
            refuse_leaks(self, scores_of_second, "padding_free")


class DpoMethod(TrainingMethod):
    """DPO's settings, its pair encoder and its reference model."""

    config_class, trainer_class = DPOConfig, DpoTrainer
    output_dtype = "float32"
    defaults: ClassVar = {"learning_rate": 1e-6, "beta": 0.1, "loss_type": "apo_zero"}
    own_keys: ClassVar = TrainingMethod.own_keys | {"padding_free": bool}  # TRL takes the key, and pads all the same

    def __init__(self, config: PostTrainingConfig) -> None:
        super().__init__(config)
        self.check_chat_model()
        options = (self.resolve_length("max_length"), config.truncates, config.plain)
        self.encoder = DpoPairEncoder(self.base, *options, template_options=self.template_options)
        self.reference = self.base
        if config.reference:
            other = BaseModel.open(config.reference, "--reference", template=config.chat_template, plain=config.plain)
            if hash_vocabulary(other.tokenizer) != hash_vocabulary(self.base.tokenizer):
                raise UserError(f"--reference {config.reference} has another tokenizer than --model.")
            self.reference = replace(other, options=self.base.options)

    @staticmethod
    def list_models(config: PostTrainingConfig) -> list[str]:
        return [config.model, *filter(None, [config.reference])]

    def settings(self, stored: Any) -> dict[str, Any]:
        return super().settings(stored) | {"reference": self.reference.identity(stored)["weights"]}

    def contents(self, stored: Any) -> dict[str, str]:
        return super().contents(stored) | self.reference.contents(stored)

    def create_trainer(self, parts: dict[str, Any], world: World, scratch: Path) -> CheckpointingMixin:
        args, model = parts["args"], parts["model"]
        # The model itself can serve: before its first step, unless it waits to be sharded, or with its adapters off.
        serves = not args.fsdp if args.precompute_ref_log_probs else self.lora is not None
        reference = None if serves and not self.config.reference else load_shards(self.reference, model.dtype, args)
        skips_padding = self.training.get("padding_free", False)
        for each in filter(None, (model, reference)) if skips_padding else ():
            skip_padding(each.base_model)
        # TRL names precomputed log-probabilities by a hash of the weights, which a rank may not have.
        key = digest([scratch.name, self.reference.contents(None), str(model.dtype)])
        with shard_references_by_layer(dpo_trainer, args, hash_module=lambda _: key):
            trainer = DpoTrainer(ref_model=reference, **parts)
        if skips_padding and trainer.aux_loss_enabled:
            raise UserError("training.padding_free needs training.router_aux_loss_coef=0 in a mixture of experts.")
        if args.precompute_ref_log_probs:
            trainer.ref_model = None
        trainer.skips_padding = skips_padding
        return trainer
