"""Checks at start-up that the fast path computes what this model's own code would, and that experts are balanced."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging as transformers_logging

from llm_foundry.distributed.dataloader.batches import MicroBatch
from llm_foundry.distributed.modeling import families, fp8
from llm_foundry.distributed.modeling.families import FAMILIES_WITH_EXPERTS, has_experts, has_fast_path
from llm_foundry.distributed.modeling.fast_path import Patches
from llm_foundry.distributed.modeling.fused_loss import LogitTransform
from llm_foundry.distributed.modeling.objective import Objective, eval_mode
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model, is_masked_lm
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.logs import log

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}


def verify_model(objective: Objective, world: World, seq_len: int, packed_data: bool) -> None:
    """Refuse a model that sees the future or other documents, and a fast path that computes something else."""
    config = objective.model.config.get_text_config()
    half = max(1, min(8, seq_len // 2))
    half += -half % objective.context.size if objective.context else 0
    start, *others = torch.randint(config.vocab_size, (3, 1, half), generator=torch.Generator().manual_seed(0))
    tolerance = 2e-2 if objective.bf16 or world.device.type == "cuda" else 1e-4  # a GPU may round to TF32

    def probe(first: Tensor, second: Tensor, document_length: int) -> MicroBatch:
        ids = torch.cat([first, second], 1)
        positions = torch.arange(2 * half)[None] % document_length
        return MicroBatch.from_tensors(ids, positions, ids.flip(1)).to(world.device)

    def differ(expected: Tensor, found: Tensor, limit: float) -> bool:
        # The median, since rounding alone can send a single token to another expert.
        errors = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-30)
        return world.any(not errors.median() <= limit)

    world.barrier()  # ranks finish loading at different times, and the first pass is a collective
    _compare_kernels(objective, world)
    with eval_mode(objective), _disable_fp8(objective):
        own = [_compute_reference_logits(objective, probe(start, other, 2 * half))[:, :half] for other in others]
        if world.any(not own[0].isfinite().all()):
            raise FoundryError("The model's logits are not finite. If it is a checkpoint's, go back with rewind.py.")
        if not objective.masked:
            if differ(own[0], own[1], tolerance):
                raise UserError(f"[model]: {config.model_type} sees later tokens, so it cannot learn to predict them.")
            if has_fast_path(objective.model) or not _has_state(objective):
                behind = [_compute_packed_logits(objective, probe(other, start, half))[:, half:] for other in others]
                # The packed passes share their kernels. The model's own may not.
                faulty = differ(behind[0], behind[1], tolerance) or differ(own[0], behind[0], 10 * tolerance)
            else:
                faulty = True
            if faulty:
                _disable_packing(objective, packed_data)
        _choose_loss(objective, world, probe(start, others[0], 2 * half), tolerance)


def check_balanced(config: Any, section: dict[str, Any]) -> None:
    """Refuse experts that nothing balances. Their router would soon send most tokens to a few of them."""
    if not has_experts(model := build_empty_model(config)):
        return
    if not has_fast_path(model):
        balanced = ", ".join(sorted(FAMILIES_WITH_EXPERTS))
        problem = f"the trainer cannot balance the experts of {model.config.model_type}. Take one of {balanced}"
    elif not model.config.router_aux_loss_coef and "router_aux_loss_coef" not in section:
        problem = "router_aux_loss_coef is 0, so nothing balances the experts. Set it, to 0.001 for example"
    else:
        return
    raise UserError(f"[model]: {problem}, or accept the risk with training.allow_unbalanced_experts = true.")


def check_context_parallel(config: Any, training: TrainingConfig, ranks: int, row_lengths: Iterable[int]) -> None:
    """Refuse a model, or rows, that `ranks` of context parallelism cannot share."""
    if ranks == 1:
        return
    model, setting = build_empty_model(config), f"parallel.context = {ranks}"
    if obstacle := _find_context_obstacle(model, training):
        raise UserError(f"{setting} does not work with {obstacle}. Remove parallel.context.")
    if (heads := families.get_head_sizes(model)[0]) % ranks:
        raise UserError(f"{setting} must divide the model's {heads} attention heads.")
    multiple, cause = (ranks * fp8.MULTIPLE, " with training.fp8") if training.fp8 else (ranks, "")
    for length in row_lengths:
        if length % multiple:
            raise UserError(
                f"{setting}{cause} needs rows of a multiple of {multiple} tokens, also for validation, and some have "
                f"{length:,}. Pack them with another --seq-len."
            )


def _compare_kernels(objective: Objective, world: World) -> None:
    """Warn of a rank that chose other kernels, as on a node without a compiler. Only rank 0's choice is logged."""
    first, *others = world.all_gather(objective.kernel_names)
    for rank, names in enumerate(others, 1):
        if changed := [f"{key.replace('_', ' ')}: {name}" for key, name in names.items() if name != first.get(key)]:
            log.warning(f"Rank {rank} has other kernels ({', '.join(changed)}), and all ranks wait for the slowest.")
            return


def _find_context_obstacle(model: Any, training: TrainingConfig) -> str | None:
    name = model.config.model_type
    if is_masked_lm(model.config):
        return f"{name}, which is a masked language model"
    if not has_fast_path(model):
        return f"{name}, only with {', '.join(sorted(families.DENSE | families.WITH_EXPERTS))}"
    if families.find_delta_layers(model) or families.find_mamba_layers(model):
        return f"{name}, whose recurrent layers need whole documents"
    return 'training.attn_implementation = "eager"' if training.attn_implementation == "eager" else None


def _compute_packed_logits(objective: Objective, batch: MicroBatch) -> Tensor:
    logits: Tensor = objective(batch, objective.compute_logits)
    return objective.context.gather(logits) if objective.context else logits


def _compute_reference_logits(objective: Objective, batch: MicroBatch) -> Tensor:
    level = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # its advice on kernels does not concern the run
    try:
        with objective.reference_mode():
            logits: Tensor = objective(batch, objective.compute_logits)
        return logits
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
            raise
        raise UserError(f"[model] describes a model that cannot run: {error}") from None
    finally:
        transformers_logging.set_verbosity(level)


def _disable_packing(objective: Objective, packed_data: bool) -> None:
    name = objective.model.config.model_type
    if has_fast_path(objective.model):
        raise FoundryError(
            f"The fast path does not give the logits of transformers' {name}. In [training], set attn_implementation "
            '= "eager", and torch_compile and the use_… keys of the kernels to false, then turn them on one by one.'
        )
    if packed_data:
        raise UserError(
            f"[model]: {name} would let packed documents see each other. Train it on one document per row, from "
            "encode.py --max-length N without pack.py. Or take a hybrid whose state is reset between documents: "
            "qwen3_5_text or granitemoehybrid."
        )
    objective.packed = False


def _has_state(objective: Objective) -> bool:
    """Tell by its layers whether a model is recurrent or convolves: before training, such a leak can be tiny."""
    model = objective.model
    layers = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    convolves = any(isinstance(module, nn.Conv1d) for module in model.modules())
    return bool(getattr(model, "_is_stateful", False) or convolves or layers - _ATTENTION_LAYERS)


def _disable_fp8(objective: Objective) -> Patches:
    """Run converted layers in high precision. FP8 had its own trial, and its noise would hide what we look for."""
    patches = Patches()
    for layer in filter(fp8.is_converted, objective.modules()):
        patches.set(layer, "forward", partial(fp8.forward_in_high_precision, layer))
    return patches


def _choose_loss(objective: Objective, world: World, batch: MicroBatch, tolerance: float) -> None:
    # Some configs name a scale that their model applies before the output layer.
    for transform in (objective.transform, LogitTransform()):
        objective.transform = transform
        if not world.any(not _fused_loss_agrees(objective, batch, tolerance)):
            return
    objective.fused = False
    name = objective.model.config.model_type
    log.warning(f"The fused loss is not that of {name}, so all logits are computed, in more memory.")


def _fused_loss_agrees(objective: Objective, batch: MicroBatch, tolerance: float) -> bool:
    head = objective.model.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        return False
    called = []

    def amplify(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        # A new model's logits are near zero, where no scale or cap makes a difference.
        called.append(True)
        return inputs[0] * (20 / (inputs[0] @ head.weight.T).float().std())

    with head.register_forward_pre_hook(amplify):
        plain = float(objective(batch, objective.compute_plain_loss))
        return bool(called) and abs(float(objective(batch, objective.compute_fused_loss)) - plain) <= tolerance * plain
