"""Group relative policy optimisation: sample several completions of a prompt, and learn from the better ones.

GRPO's own loss stays near 0 whatever happens, so divergence is judged by how well the model predicts a fixed text. It
may rightly forget that text while its reward grows. So a rise is ignored while the reward keeps half of its best gain,
unless the loss exceeds three times that of random guessing.
"""

import math
from pathlib import Path
from typing import Any, ClassVar

import torch
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

from llm_foundry.alignment.gym.scoring import ANSWER_RULES
from llm_foundry.alignment.preprocessing.prompts import PromptEncoder, decode_examples
from llm_foundry.alignment.rollouts import engines, node
from llm_foundry.alignment.rollouts.rewards import GYM, is_model, open_reward
from llm_foundry.alignment.rollouts.unscored import rank_unscored_last
from llm_foundry.alignment.rollouts.weights import send_in_file_format
from llm_foundry.alignment.run_config import PostTrainingConfig
from llm_foundry.alignment.training.fsdp import load_shards, shard_references_by_layer
from llm_foundry.alignment.training.method import TrainingMethod
from llm_foundry.alignment.training.sampling import EpochSamplerMixin
from llm_foundry.alignment.training.trainer_mixin import CheckpointingMixin
from llm_foundry.shared.training.world import World, reshard
from llm_foundry.shared.utils.errors import UserError, suggest

SCALINGS = ("group", "batch", "none")
_PROBE_TOKENS = 256
_TREND_STEPS = 10
_LOSSES_PER_COMPLETION = ("grpo", "dr_grpo", "sapo", "luspo")  # the others are means over tokens


class GrpoTrainer(EpochSamplerMixin, GRPOTrainer):
    """TRL's GRPOTrainer with our checkpoints, prompt ids and ranking of unscored completions."""

    library_methods = (
        *EpochSamplerMixin.library_methods,
        *("_generate_and_score_completions", "_tokenize_prompts", "_calculate_rewards"),
    )
    library_attributes = (*CheckpointingMixin.library_attributes, "_tokenizer", "entropy_coef", "_last_world_entropy")
    monitored_name, max_rise = "loss per token of the first prompt", 2.0
    _reward_trend: list[float] | None = None
    """The first reward, the smoothed one, and the best of the smoothed ones."""
    _probed_step = -1

    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        if self.args.use_vllm:
            send_in_file_format(self.vllm_generation)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        self._prompt_ids = [example["ids"] for example in inputs]
        reshard(self.model)  # vLLM is sent the shards' weights
        return super()._generate_and_score_completions(inputs)

    def _tokenize_prompts(self, prompts: Any) -> Any:
        """Return the ids that SFT trained on: one BOS, and a marker that a prompt spells out is text."""
        return self._prompt_ids, None, {}

    def _calculate_rewards(self, *arguments: Any, **named: Any) -> torch.Tensor:
        found, training = super()._calculate_rewards(*arguments, **named), self.model.training
        group, weights = self.num_generations if training else self.num_generations_eval, self.reward_weights
        self._rewards = rank_unscored_last(found.view(-1, group, len(weights)), weights.to(found.device)).view_as(found)
        return self._rewards

    # Validation

    def get_eval_batch_size(self) -> int:
        return max(1, int(self.args.per_device_eval_batch_size // self.num_generations_eval))

    def collate_eval_batch(self, examples: list[Any]) -> Any:
        return [dict(example) for example in examples for _ in range(self.num_generations_eval)]

    def get_eval_weights(self, inputs: Any) -> dict[str, float]:
        """Return counts over all ranks, since TRL gathers the rewards."""
        scored, mask, last = ~self._rewards.isnan(), inputs["completion_mask"], inputs["completion_ids"]
        ends = torch.tensor([*self.eos_token_ids, self._tokenizer.pad_token_id], device=last.device)
        ended = (torch.isin(last, ends) & mask.bool()).any(1)
        tokens, terminated = self.run_context.world.sum(int(mask.sum()), int(ended.sum()))
        weights = {"examples": float(len(scored)), "reward": int(scored.any(1).sum()), "entropy": tokens, "kl": tokens}
        weights |= {f"completions/{kind}_terminated_length": terminated for kind in ("mean", "min", "max")}
        for name, count in zip(self.reward_func_names, scored.sum(0).tolist(), strict=True):
            weights[f"rewards/{name}/mean"] = count
        return weights | ({} if self.loss_type in _LOSSES_PER_COMPLETION else {"loss": tokens})

    # Divergence

    def training_step(self, *arguments: Any, **named: Any) -> Any:
        if self._probed_step != self.state.global_step:
            self._probed_step, self._probe_loss = self.state.global_step, self._compute_probe_loss()
        return super().training_step(*arguments, **named)

    @torch.no_grad()
    def _compute_probe_loss(self) -> float:
        ids = torch.tensor([self.train_dataset[0]["ids"][:_PROBE_TOKENS]], device=self.args.device)
        found = self.model.eval()(input_ids=ids, labels=ids, use_cache=False, fused_lm_head=True)
        reshard(self.model)
        return float(-found.log_probs.sum() / max(ids.numel() - 1, 1))

    def get_monitored_value(self, inputs: Any, loss: torch.Tensor) -> tuple[Any, Any]:
        """Monitor the loss of a fixed text, since GRPO's loss stays near 0 and a step's reward is noisy.

        A policy may rightly forget that text while its reward grows, though not to where it is far worse than chance.
        """
        is_lost = self._probe_loss > 3 * math.log(len(self._tokenizer))
        if self.accelerator.sync_gradients and self._keeps_reward_gain() and not is_lost and self._divergence.count:
            return min(self._probe_loss, self._divergence.smoothed), 1
        return (self._probe_loss, 1) if self.accelerator.sync_gradients else (0.0, 0)

    def _keeps_reward_gain(self) -> bool:
        """Note the step's reward, and tell whether it has at least half of the best rise so far."""
        if not len(scored := self._rewards[~self._rewards.isnan().all(1)]):
            return False
        reward = float((scored.cpu() * self.reward_weights.cpu()).nansum(1).mean())
        first, smoothed, best = self._reward_trend or [reward] * 3
        smoothed += (reward - smoothed) / _TREND_STEPS
        self._reward_trend = [first, smoothed, max(best, smoothed)]
        return reward > (first + max(best, smoothed)) / 2


class GrpoMethod(TrainingMethod):
    """GRPO's settings, its prompt encoder, its rewards and its rollout engine."""

    config_class, trainer_class = GRPOConfig, GrpoTrainer
    output_dtype = "float32"
    defaults: ClassVar = {
        "learning_rate": 1e-6,
        "num_generations": 8,
        "beta": 0.0,
        "loss_type": "dapo",
        "max_completion_length": 512,
        "disable_dropout": True,  # or the policy that is trained would not be the one that was sampled
    }
    own_keys: ClassVar = TrainingMethod.own_keys | {"max_prompt_length": int, "max_completion_length": int}

    def __init__(self, config: PostTrainingConfig) -> None:
        super().__init__(config)
        self.check_chat_model()
        if (scaling := self.training.get("scale_rewards", "group")) not in SCALINGS:
            raise UserError(f"training.scale_rewards cannot be {scaling!r}. {suggest(scaling, SCALINGS)}")
        length = self.resolve_length("max_prompt_length", reserved=self.training["max_completion_length"])
        self.encoder = PromptEncoder(
            self.base, length, False, GYM in config.reward, template_options=self.template_options
        )
        self.rewards = [open_reward(spec, self.base) for spec in config.reward]
        names = [reward.__name__ for reward in self.rewards]
        if len(set(names)) < len(names):
            raise UserError(f"Two of --reward have the same name, which their metrics need: {', '.join(names)}.")
        if len(self.training.get("reward_weights") or names) != len(names):
            raise UserError(f"training.reward_weights needs one weight for each of --reward: {', '.join(names)}.")

    @staticmethod
    def list_models(config: PostTrainingConfig) -> list[str]:
        return [config.model, *filter(is_model, config.reward)]

    def settings(self, stored: Any) -> dict[str, Any]:
        settings = super().settings(stored) | {"rewards": [reward.identity(stored) for reward in self.rewards]}
        # Each is named only where it changes what is learnt. Scaling a group undoes the correction of a lone reward.
        longest = self.training["max_prompt_length"] + self.training["max_completion_length"]
        if any(reward.context and reward.context < longest for reward in self.rewards):
            settings["too_long"] = "ranked last"
        is_scaled_alone = len(self.rewards) == 1 and self.training.get("scale_rewards", "group") == "group"
        if GYM in self.config.reward and not is_scaled_alone:
            settings["chance_corrected"] = True
        return settings | (ANSWER_RULES if GYM in self.config.reward else {})

    def contents(self, stored: Any) -> dict[str, str]:
        found = [super().contents(stored), *(reward.contents(stored) for reward in self.rewards)]
        return {name: content for each in found for name, content in each.items()}

    def get_trl_values(self, world: World) -> dict[str, Any]:
        values = super().get_trl_values(world) | {"max_completion_length": self.training["max_completion_length"]}
        # Each batch is one call to the sampler. Without gradients, four times a pass's rows fit.
        group = values.get("num_generations_eval") or values["num_generations"]
        rows = values.get("per_device_train_batch_size", 8)
        values.setdefault("per_device_eval_batch_size", max(1, 4 * rows // group) * group)
        length = self.training["max_prompt_length"] + self.training["max_completion_length"]
        on_gpu = world.device.type == "cuda"
        return engines.add_engine_config(values, self.config.rollouts, on_gpu, length, self.base.stop_ids)

    def create_trainer(self, parts: dict[str, Any], world: World, scratch: Path) -> CheckpointingMixin:
        args, model = parts["args"], parts["model"]
        if (prompts := len(parts["train_dataset"])) < (needed := args.generation_batch_size // args.num_generations):
            raise UserError(f"One batch takes {needed:,} prompts, and the input has {prompts:,}. Lower the batch.")
        for key in ("train_dataset", "eval_dataset"):
            parts[key] = parts[key] and parts[key].with_transform(decode_examples)
        if self.base.added_ids and args.use_vllm:  # which reads the model's folder
            self.point_to_fitted_copy(model, world, scratch)
        if self.config.rollouts == "node":
            url = node.start_server(model.name_or_path, args) if world.is_main else None
            args.vllm_server_base_url = world.all_gather(url, long_timeout=True)[0]
        for reward in self.rewards:
            reward.load(args)

        def load_reference(*_: Any, **__: Any) -> Any:
            return load_shards(self.base, model.dtype, args)

        with shard_references_by_layer(grpo_trainer, args, create_model_from_path=load_reference):
            return GrpoTrainer(reward_funcs=list(self.rewards), **parts)
