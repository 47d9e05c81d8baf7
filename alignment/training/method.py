"""The base class of post-training methods: settings, building the trainer, and export."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from peft import get_peft_model
from transformers import set_seed

from llm_foundry.alignment.base_model import BaseModel
from llm_foundry.alignment.preprocessing.examples import ExampleEncoder
from llm_foundry.alignment.run_config import PostTrainingConfig
from llm_foundry.alignment.training.arguments import DEFAULTS, build_lora_config, check_training, get_hashed_settings
from llm_foundry.alignment.training.checkpoints import TrlCheckpoint
from llm_foundry.alignment.training.experts import freeze_routers, lacks_balance_loss
from llm_foundry.alignment.training.fsdp import load_shards
from llm_foundry.alignment.training.trainer_mixin import CheckpointingMixin
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.logs import log

DEFAULT_MAX_LENGTH = 4096
_READ_WEIGHTS = ("use_dora", "modules_to_save", "layer_replication")


class TrainingMethod:
    """A method of post-training. Making one checks the settings and opens the tokenizer, and loads no weights."""

    config_class: ClassVar[Any]
    trainer_class: ClassVar[type[CheckpointingMixin]]
    defaults: ClassVar[dict[str, Any]]
    own_keys: ClassVar[dict[str, Any]] = {"chat_template_kwargs": dict}
    """The types of the keys in `[training]` that TRL is not given."""
    is_reward_model: ClassVar[bool] = False
    output_dtype: ClassVar[str | None] = None
    """float32 where the updates are so small that half precision would round most of them away."""
    encoder: ExampleEncoder

    def __init__(self, config: PostTrainingConfig) -> None:
        self.trainer_class.check_library()
        check_training(self.config_class, config.training, self.own_keys, f"{config.where} [training]")
        self.config, self.training = config, DEFAULTS | self.defaults | config.training
        self.lora = build_lora_config(config, "SEQ_CLS" if self.is_reward_model else "CAUSAL_LM")
        options = dict(self.training.get("model_init_kwargs") or {})
        if options.get("dtype", "float32") != "float32" and not self.lora:
            raise UserError("model_init_kwargs.dtype would round small updates away. Set training.bf16, or use [lora].")
        options["trust_remote_code"] = self.training.get("trust_remote_code", False)
        self.template_options = self.training.get("chat_template_kwargs", {})
        fitting: dict[str, Any] = {"template": config.chat_template, "plain": config.plain, "options": options}
        self.base = BaseModel.open(config.model, is_reward_model=self.is_reward_model, **fitting)

    @staticmethod
    def list_models(config: PostTrainingConfig) -> list[str]:
        """Return all that a run loads."""
        return [config.model]

    def settings(self, stored: Any) -> dict[str, Any]:
        """Return what the fingerprint covers. `stored` is the job that the output folder holds, if any."""
        return {
            "model": self.base.identity(stored),
            "training": get_hashed_settings(self.training, DEFAULTS | self.defaults),
            "lora": self.config.lora,
            "output_dtype": self.config.output_dtype,
        } | ({"routers": "frozen"} if self.freezes_routers else {})

    def contents(self, stored: Any) -> dict[str, str]:
        """Return the entries of `StageJob.contents` for all but the data."""
        return self.base.contents(stored)

    @property
    def freezes_routers(self) -> bool:
        return lacks_balance_loss(self.base.config, self.training, self.is_reward_model)

    def resolve_length(self, key: str, reserved: int = 0) -> int:
        """Settle a length in tokens, of which the model's context must hold `reserved` more."""
        room = self.base.context - reserved if self.base.context else None
        limit: int = self.training.get(key) or min(DEFAULT_MAX_LENGTH, room or DEFAULT_MAX_LENGTH)
        if room is not None and not 0 < limit <= room:
            taken = f", {reserved:,} of them for training.max_completion_length" if reserved else ""
            raise UserError(
                f"training.{key} does not fit: the model has {self.base.context:,} positions{taken}. Ask for "
                "less, or raise training.model_init_kwargs.max_position_embeddings."
            )
        self.training[key] = limit
        return limit

    def get_trl_values(self, world: World) -> dict[str, Any]:
        return {key: value for key, value in self.training.items() if key not in (*self.own_keys, "model_init_kwargs")}

    def create_trainer(self, parts: dict[str, Any], world: World, scratch: Path) -> CheckpointingMixin:
        """Create the trainer from `parts`, the arguments that all of TRL's trainers take."""
        return self.trainer_class(**parts)

    def build_trainer(
        self, arguments: Any, examples: Any, held_out: Any, world: World, scratch: Path
    ) -> CheckpointingMixin:
        set_seed(arguments.seed)
        parts = {"model": self._load_model(arguments), "args": arguments, "peft_config": self.lora}
        parts |= {"train_dataset": examples, "eval_dataset": held_out, "processing_class": self.base.tokenizer}
        world.barrier()
        with self._as_user_error():
            trainer = self.create_trainer(parts, world, scratch)
        if self.freezes_routers:
            freeze_routers(trainer.model)
        if self.lora and self.trains_embeddings:
            log.info("The embeddings train beside the adapters, so that the model learns its template's markers.")
            for layer in filter(None, (trainer.model.get_input_embeddings(), trainer.model.get_output_embeddings())):
                layer.requires_grad_()
        for name, weight in trainer.model.named_parameters() if self.lora else ():
            # An encoder's pooler may be new and random, and checkpoints hold only what trains.
            if weight.requires_grad_(weight.requires_grad or ".pooler." in name).requires_grad:
                weight.data = weight.data.float()
        return trainer

    def point_to_fitted_copy(self, model: Any, world: World, scratch: Path) -> None:
        """Save the model with its added tokens, for whatever loads it again by its name."""
        if world.is_main:
            self.base.save(self.base.load(torch.float32), scratch / "start")
        world.barrier()
        model.name_or_path = model.config.name_or_path = str(scratch / "start")

    def _load_model(self, arguments: Any) -> Any:
        if arguments.fsdp and (keys := [key for key in _READ_WEIGHTS if (self.config.lora or {}).get(key)]):
            log.warning(f"For lora.{keys[0]}, peft reads whole weights, so each rank loads all of them once.")
            return self.base.load(self.get_dtype(arguments))
        return load_shards(self.base, self.get_dtype(arguments), arguments)

    def get_dtype(self, arguments: Any) -> Any:
        """Return the type to load in. Weights that train are float32, or small updates would be rounded away."""
        return self.base.options.get("dtype") or (torch.bfloat16 if self.lora and arguments.bf16 else torch.float32)

    @property
    def trains_embeddings(self) -> bool:
        return bool((self.config.lora or {}).get("train_embeddings", False))

    def check_chat_model(self) -> None:
        """Check the model for DPO and GRPO, whose reference under LoRA is the model with its adapters off."""
        if self.trains_embeddings:
            raise UserError("lora.train_embeddings would change the reference model too. It is for sft.py.")
        if self.base.is_new_to_chat and not self.config.plain:
            log.warning(f"{self.base.name} has not learnt this chat template, and may never stop. Run sft.py first.")

    def export(self, checkpoint: TrlCheckpoint, folder: Path) -> None:
        """Save a model that from_pretrained loads. It is built anew, so DDP, FSDP and a restart give the same."""
        with torch.random.fork_rng(devices=[]):
            model = self.base.load(torch.float32)
            if self.lora:
                model = get_peft_model(model, build_lora_config(self.config, self.lora.task_type))
            checkpoint.load_unsharded(model)
        if self.lora:
            pooled = any(".pooler." in name for name in checkpoint.record["trained"])
            if not (self.trains_embeddings or self.base.added_ids or pooled):  # else more than the adapters changed
                model.save_pretrained(folder / "adapter", save_embedding_layers=False)
            _untie_adapted(model)
            model = model.merge_and_unload()
        self.base.save(model, folder, self.config.output_dtype or self.output_dtype)

    @contextmanager
    def _as_user_error(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, NotImplementedError) as error:
            log.debug("The trainer was refused", exc_info=True)
            raise UserError(f"These settings cannot be trained with: {first_line(error)}.") from None


def _untie_adapted(model: Any) -> None:
    """Untie the head from the embeddings if either has an adapter, which merging would put into both."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    embeddings, head = (getattr(layer, "base_layer", layer) for layer in ends)
    if head is not None and (embeddings, head) != ends and head.weight is embeddings.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
