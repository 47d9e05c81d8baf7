"""Padding-free batches: several sequences in one row, and the check that none of them sees another."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import DataCollatorWithFlattening

from llm_foundry.shared.utils.errors import UserError


def refuse_leaks(trainer: Any, scores_of_second: Callable[[list[int], list[int]], torch.Tensor], key: str) -> None:
    """Refuse a model in which sequences of a row affect each other, as recurrent layers without kernels do."""
    size = len(trainer.processing_class)
    first, other, second = ([size // 2 + (start + place) % (size // 4) for place in range(12)] for start in (0, 17, 40))
    gap = (scores_of_second(first, second) - scores_of_second(other, second)).abs().max().item()
    if trainer.run_context.world.any(gap > (0.05 if trainer.args.bf16 or trainer.args.fp16 else 1e-4)):
        raise UserError(
            f"In this model, one conversation of a row affects the next. Set training.{key}=false, or install the "
            "kernels of its recurrent layers."
        )


def skip_padding(backbone: torch.nn.Module) -> None:
    """Run a right-padded batch through a model's layers as one row, and hand its states back in the batch's shape."""
    flatten = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    masks: list[torch.Tensor] = []

    def before(_: Any, arguments: Any, named: dict[str, Any]) -> Any:
        ids, mask = named.pop("input_ids"), named.pop("attention_mask").bool()
        masks[:] = [mask]
        flat = flatten([{"input_ids": row[kept].tolist()} for row, kept in zip(ids.cpu(), mask.cpu(), strict=True)])
        del flat["labels"]
        on_device = {key: part.to(ids.device) if torch.is_tensor(part) else part for key, part in flat.items()}
        return arguments, named | on_device

    def after(_: Any, __: Any, output: Any) -> None:
        mask, states = masks[0], output.last_hidden_state[0]
        output.last_hidden_state = states.new_zeros(*mask.shape, states.shape[-1]).index_put((mask,), states)

    backbone.register_forward_pre_hook(before, with_kwargs=True)
    backbone.register_forward_hook(after)
