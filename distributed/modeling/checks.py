"""Checks at start-up that the fast path computes what this model's own code would."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from llm_foundry.distributed.feeding.batches import MicroBatch
from llm_foundry.distributed.modeling.fused_loss import LogitTransform
from llm_foundry.distributed.modeling.objective import Objective
from llm_foundry.shared.errors import UserError
from llm_foundry.shared.logs import log

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}


@torch.no_grad()
def verify(objective: Objective, device: torch.device, seq_len: int) -> None:
    """Refuse a model that sees the future, and move one that needs it to a slower, exact path."""
    config = objective.model.config.get_text_config()
    half = max(1, min(8, seq_len // 2))
    ids = torch.randint(config.vocab_size, (2, 1, 2 * half), generator=torch.Generator().manual_seed(0)).to(device)
    one = MicroBatch(ids[0], torch.arange(2 * half, device=device)[None], ids[1])
    tolerance = 2e-2 if objective.bf16 else 1e-4

    def logits(batch: MicroBatch, packed: bool) -> Tensor:
        objective.packed = packed
        return objective(batch, objective.logits).float()  # type: ignore[no-any-return]

    def differ(first: Tensor, second: Tensor) -> bool:
        return bool((first - second).norm() > tolerance * first.norm())

    objective.eval()
    try:
        alone = logits(one, packed=False)[:, :half]
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise UserError(f"[model] describes a model that cannot run: {error}") from None
    start, other = ids[0, :, :half], ids[1, :, :half]
    if differ(alone, logits(replace(one, input_ids=torch.cat([start, other], 1)), packed=False)[:, :half]):
        raise UserError(
            f"[model]: this {config.model_type} model sees later tokens, so it cannot learn to predict them. "
            "An encoder needs is_decoder = true."
        )
    # Packed behind another document, a document must give the logits that it gives alone.
    behind = MicroBatch(torch.cat([other, start], 1), one.position_ids % half, one.targets)
    if _has_state(objective) or differ(alone, logits(behind, packed=True)[:, half:]):
        objective.packed = False
        log.warning(f"{config.model_type} does not keep packed documents apart, so each gets a slower pass of its own.")
    # Some configs name a scale that their model applies before the output layer.
    for transform in (objective.transform, LogitTransform()):
        objective.transform = transform
        if _fused_loss_agrees(objective, one, tolerance):
            break
    else:
        objective.fused = False
        log.warning(f"The fused loss is not that of {config.model_type}, so all logits are computed, in more memory.")
    objective.train()


def _has_state(objective: Objective) -> bool:
    """Find recurrences and convolutions by their kind too: before training, their leak can be tiny."""
    model = objective.model
    layers = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    convolves = any(isinstance(module, nn.Conv1d) for module in model.modules())
    return bool(getattr(model, "_is_stateful", False) or convolves or layers - _ATTENTION_LAYERS)


def _fused_loss_agrees(objective: Objective, batch: MicroBatch, tolerance: float) -> bool:
    head = objective.model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return False
    called = []

    def amplify(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        # A new model's logits are near zero, where no scale or cap makes a difference.
        called.append(True)
        return inputs[0] * (20 / (inputs[0] @ head.weight.T).float().std())

    with head.register_forward_pre_hook(amplify):
        plain = float(objective(batch, objective.plain_loss))
        return bool(called) and abs(float(objective(batch, objective.fused_loss)) - plain) <= tolerance * plain
