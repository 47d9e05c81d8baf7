"""Distillation: the student learns its teacher's next-token distributions, on given answers or on its own.

A teacher that does not stop at its template's end token is refused, since it would teach that. The loss is a mean over
all answer tokens of a step, whatever the ranks and the accumulation. Samples do depend on the number of ranks, and vLLM
draws others after a restart. An epoch leaves out the examples that do not fill its last step.
"""

from pathlib import Path
from typing import Any, ClassVar

import torch
from trl import DistillationConfig, DistillationTrainer
from trl.trainer.utils import pad

from llm_foundry.alignment.base_model import BaseModel
from llm_foundry.alignment.distillation.loss import DistillationLoss, Predictions, compute_logits
from llm_foundry.alignment.distillation.matching import UNALIGNED, PairedExample, TokenMatcher
from llm_foundry.alignment.preprocessing.distillation import PairedConversationEncoder, PairedPromptEncoder
from llm_foundry.alignment.rollouts import engines
from llm_foundry.alignment.rollouts.weights import send_in_file_format
from llm_foundry.alignment.run_config import PostTrainingConfig
from llm_foundry.alignment.training.experts import lacks_balance_loss
from llm_foundry.alignment.training.fsdp import apply_fsdp, load_shards
from llm_foundry.alignment.training.method import TrainingMethod
from llm_foundry.alignment.training.sampling import EpochSamplerMixin
from llm_foundry.alignment.training.trainer_mixin import CheckpointingMixin
from llm_foundry.shared.training.world import World, reshard
from llm_foundry.shared.utils.errors import UserError

_ON_POLICY_KEYS = {"max_prompt_length", "max_completion_length", "top_p", "top_k", "min_p", "generation_kwargs"}
_UNUSED_KEYS = {"log_completions", "max_tool_calling_iterations"}


class DistillTrainer(EpochSamplerMixin, DistillationTrainer):
    """TRL's DistillationTrainer with our checkpoints, given answers, and a loss across tokenizers."""

    library_methods = (*EpochSamplerMixin.library_methods, "_generate_single_turn")
    library_attributes = (*CheckpointingMixin.library_attributes, "_forward_redirection", "_step", "eos_token_ids")
    _batches: list[dict[str, Any]]
    _step: int

    def __init__(self, teacher: Any, matcher: TokenMatcher, on_policy: bool, **parts: Any) -> None:
        super().__init__(**parts)  # without the teacher, which it would refuse or compare id by id
        if self.args.use_vllm:
            send_in_file_format(self.vllm_generation)
        self.teacher, self.matcher = teacher.requires_grad_(False).eval(), matcher
        if self.args.fsdp:
            apply_fsdp(teacher, self.args)
        else:
            teacher.to(self.args.device)
        first_bytes = torch.tensor(matcher.list_first_bytes(), device=self.args.device)
        self.loss = DistillationLoss(self.beta, self.temperature, first_bytes, on_policy)
        rows = (each.get_output_embeddings().weight.shape[0] for each in (self.model, teacher))
        self.groups = [torch.tensor(each, device=self.args.device) for each in matcher.list_groups(*rows)]

    def check_model(self) -> None:
        """Refuse a model that does more to its logits than `compute_logits` knows of."""
        for model, base in ((self.model, self.matcher.student), (self.teacher, self.matcher.teacher)):
            ids = [list(range(len(base.tokenizer)))[-4:]]
            with self.accelerator.autocast():
                own = model(input_ids=torch.tensor(ids, device=self.args.device), use_cache=False).logits.float()
                found = compute_logits(model, self._predict(model, self.groups[0], ids).states)
            if (found - own).norm() > 0.05 * own.norm():
                raise UserError(f"{base.flag} {base.name} scales its logits in a way that distillation does not know.")

    def _prepare_inputs(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the next batch. In training, TRL's loader gives all of a step's rows for each of its batches."""
        if not self.model.training:
            return {"examples": self._pair(rows), "divisor": None}
        count: int = self.args.gradient_accumulation_steps
        if self._step % count == 0:
            examples = sorted(self._pair(rows), key=lambda each: len(each.input_ids))  # for less padding
            size, divisor = len(examples) // count, max(self._counts["positions"], 1) / self.args.world_size
            self._batches = [
                {"examples": examples[n * size : (n + 1) * size], "divisor": divisor} for n in range(count)
            ]
            self._total_train_tokens += int(self._counts["tokens"])
        return self._batches[self._step % count]

    def _pair(self, rows: list[dict[str, Any]]) -> list[PairedExample]:
        """Return the rows' examples, with sampled completions if on-policy, and note their figures over all ranks."""
        completions = []
        if self.loss.on_policy:
            reshard(self.model)  # vLLM is sent the shards' weights
            completions = self._generate_single_turn([row["prompt_ids"] for row in rows], None, {})
            examples = [
                self.matcher.pair_completion(row["prompt_ids"], row["teacher_prompt_ids"], completion)
                for row, completion in zip(rows, completions, strict=True)
            ]
        else:
            examples = [PairedExample(**row) for row in rows]
        own = {
            "tokens": sum(len(each.input_ids) for each in examples),
            "positions": sum(len(each.positions) for each in examples),
            "aligned": sum(at != UNALIGNED for each in examples for at in each.teacher_positions),
            "completions": len(completions),
            "sampled": sum(map(len, completions)),
            "clipped": sum(ids[-1] not in self.eos_token_ids for ids in completions),
        }
        counts = self._counts = dict(zip(own, self.run_context.world.sum(*own.values()), strict=True))
        metrics = self._metrics["train" if self.model.training else "eval"]
        metrics["aligned_ratio"].append(counts["aligned"] / max(counts["sampled"] or counts["positions"], 1))
        if completions:
            metrics["completions/mean_length"].append(counts["sampled"] / counts["completions"])
            metrics["completions/clipped_ratio"].append(counts["clipped"] / counts["completions"])
        return examples

    def get_eval_weights(self, inputs: Any) -> dict[str, float]:
        tokens = {"aligned_ratio": self._counts["sampled"] or self._counts["positions"]}
        return tokens | {"examples": self._counts["completions"], "loss": _count_positions(inputs["examples"])}

    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Any:
        examples, student = inputs["examples"], self.accelerator.unwrap_model(model)

        def compute(_: Any) -> torch.Tensor:
            own = self._predict(student, self.groups[0], [each.input_ids for each in examples])
            return self.loss(examples, own, theirs)

        @torch.no_grad()
        def ask_teacher(_: Any) -> Predictions:
            return self._predict(self.teacher, self.groups[1], [each.teacher_ids for each in examples])

        # DDP and FSDP act only within the forward pass of the model that they wrap.
        with self.accelerator.autocast():
            theirs = self._forward_redirection(self.teacher, self.teacher, ask_teacher, None)
            total = self._forward_redirection(model, student, compute, None)
        return total / (inputs["divisor"] or max(_count_positions(examples), 1))

    def _predict(self, model: Any, groups: torch.Tensor, rows: list[list[int]]) -> Predictions:
        # No mask is needed, since no token sees the padding to its right.
        ids = pad([torch.tensor(row) for row in rows], pad_to_multiple_of=self.pad_to_multiple_of).to(self.args.device)
        backbone = (model.get_base_model() if hasattr(model, "get_base_model") else model).base_model
        return Predictions(model, groups, ids, backbone(input_ids=ids, use_cache=False).last_hidden_state)


def _count_positions(examples: list[PairedExample]) -> int:
    return sum(len(each.positions) for each in examples)


class DistillMethod(TrainingMethod):
    """Distillation's settings, its encoder and its teacher."""

    config_class, trainer_class = DistillationConfig, DistillTrainer
    output_dtype = "float32"
    defaults: ClassVar = {"learning_rate": 2e-5, "beta": 0.0, "max_completion_length": 512, "disable_dropout": True}
    own_keys: ClassVar = TrainingMethod.own_keys | {
        **dict.fromkeys(("max_length", "max_prompt_length"), int),
        "teacher_model_init_kwargs": dict,
    }

    def __init__(self, config: PostTrainingConfig) -> None:
        super().__init__(config)
        for key in config.training.keys() & (_UNUSED_KEYS | ({"max_length"} if config.on_policy else _ON_POLICY_KEYS)):
            when = "" if key in _UNUSED_KEYS else f" {'with' if config.on_policy else 'without'} --on-policy"
            raise UserError(f"training.{key} has no effect in distillation{when}.")
        assert config.teacher
        options = self.training.get("teacher_model_init_kwargs", {})
        options = options | {"trust_remote_code": self.base.options["trust_remote_code"]}
        self.teacher = BaseModel.open(config.teacher, "--teacher", options=options)
        if self.teacher.is_new_to_chat:
            raise UserError(
                f"--teacher {config.teacher} does not stop at the end of an answer, and would teach that. Run sft.py "
                f"on it first. If it is a chat model, add the id of {self.teacher.chats.terminator} to eos_token_id "
                "in its generation_config.json."
            )
        self.matcher = TokenMatcher(self.base, self.teacher)
        common = {"matcher": self.matcher, "template_options": self.template_options}
        if config.on_policy:
            self.training["beta"] = config.training.get("beta", 1.0)
            length = self.resolve_length("max_prompt_length", reserved=self.training["max_completion_length"])
            self.encoder = PairedPromptEncoder(self.base, length, False, False, **common)
        else:
            length = self.resolve_length("max_length")
            self.encoder = PairedConversationEncoder(self.base, length, config.truncates, **common)

    @staticmethod
    def list_models(config: PostTrainingConfig) -> list[str]:
        return [config.model, *filter(None, [config.teacher])]

    def settings(self, stored: Any) -> dict[str, Any]:
        own = {"teacher": self.teacher.identity(stored)["weights"], "on_policy": self.config.on_policy}
        return super().settings(stored) | own

    def contents(self, stored: Any) -> dict[str, str]:
        return super().contents(stored) | self.teacher.contents(stored)

    @property
    def freezes_routers(self) -> bool:
        return lacks_balance_loss(self.base.config, {}, True)  # this trainer has none

    @property
    def trains_embeddings(self) -> bool:
        return bool((self.config.lora or {}).get("train_embeddings", self.base.is_new_to_chat))

    def get_trl_values(self, world: World) -> dict[str, Any]:
        values = super().get_trl_values(world)
        if not self.config.on_policy:
            return values
        length = self.training["max_prompt_length"] + self.training["max_completion_length"]
        on_gpu = world.device.type == "cuda"
        return engines.add_engine_config(values, self.config.rollouts, on_gpu, length, self.base.stop_ids)

    def create_trainer(self, parts: dict[str, Any], world: World, scratch: Path) -> CheckpointingMixin:
        args, count = parts["args"], len(parts["train_dataset"])
        if count < (needed := args.per_device_train_batch_size * args.gradient_accumulation_steps * world.size):
            raise UserError(f"One step takes {needed:,} examples, and the input has {count:,}. Lower the batch.")
        if self.base.added_ids and args.use_vllm:
            self.point_to_fitted_copy(parts["model"], world, scratch)
        dtype = self.teacher.options.get("dtype") or (torch.bfloat16 if args.bf16 else torch.float32)
        teacher = load_shards(self.teacher, dtype, args)
        return DistillTrainer(teacher, self.matcher, self.config.on_policy, **parts)
