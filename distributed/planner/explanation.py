"""What plan.py says of a run that it has chosen: the rule behind each value, and where the rules may not hold."""

import math
from dataclasses import dataclass
from typing import Any

from llm_foundry.distributed.planner import rules
from llm_foundry.distributed.planner.hardware import Hardware
from llm_foundry.distributed.planner.sizing import NEGLIGIBLE_GAIN, Allocator, SizedRun
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.training.scaling_law import PUBLISHED_LAW

MUENNIGHOFF = "Muennighoff et al. (arXiv 2305.16264)"
DEEPSEEK = "DeepSeek LLM (arXiv 2401.02954)"
BERGSMA = "Bergsma et al. (arXiv 2505.13738)"
KIM = "Kim et al. (arXiv 2509.14786)"


@dataclass(frozen=True)
class TrainingText:
    """The text that a run is planned for."""

    unique_tokens: float
    packed_tokens: float
    """More than the unique ones, after rehydration."""
    seq_len: int
    vocab_size: int
    tokenizer: str | None
    """The hash of its vocabulary, if one was given."""
    fill: float = 1.0
    """The share of a row that is no padding."""
    most_repeats: int = 1


@dataclass(frozen=True)
class PlannedRun:
    """A sized run with the settings that train it."""

    sized: SizedRun
    tokens: float
    """In whole steps."""
    timescale: float
    sections: dict[str, dict[str, Any]]
    """The chosen keys of [training] and [parallel]."""
    gpus: int
    gpu_hours: list[float]
    """With the best overlap of traffic, and with none."""


def explain(
    run: PlannedRun,
    allocator: Allocator,
    text: TrainingText,
    hardware: Hardware,
    kept: dict[str, Any],
    training: TrainingConfig,
) -> dict[str, str]:
    """Return each value of the run with its source."""
    model, chosen, unique = run.sized.model, run.sections["training"], text.unique_tokens
    law = f"the law for repeated data of {MUENNIGHOFF}" if allocator.law == PUBLISHED_LAW else "your ladder's law"
    size = "Yours"
    if len(allocator.models) > 1:
        size = f"Width {model.section['hidden_size']:,}, {model.section['num_hidden_layers']} layers. From {law}"
    length = "Yours" if allocator.tokens else f"From {law}"
    if not allocator.tokens and run.sized.tokens == unique * rules.get_max_epochs(model.parameters, unique):
        length = f"More would overfit, by our fit to the tuned runs of {KIM}"
    decay = f"A timescale of {run.timescale:,.0f} steps, from {BERGSMA}"
    if run.timescale == rules.MIN_TIMESCALE_STEPS:
        decay = f"A timescale of {run.timescale:,.0f} steps, the shortest that {KIM} used. The rules ask for less"
    elif (factor := rules.get_repetition_factor(model.parameters, run.tokens, unique)) >= 1.05:
        decay += f", shortened {factor:.1f} times for repetition by our fit to the tuned runs of {KIM}"

    def source(key: str, rule: str) -> str:
        if key not in kept:
            return rule
        return "Yours" if kept[key] == chosen[key] else f"In place of your {kept[key]:,}"

    rate = source("learning_rate", f"From the fit of {DEEPSEEK}")
    rate += f", carried over from width {training.base_width:,}" if training.base_width else ""
    batch = source("global_batch_tokens", f"From the fit of {DEEPSEEK}")
    shape, warmup = (source(key, f"As in {BERGSMA}") for key in ("lr_scheduler_type", "warmup_steps"))
    schedule = shape if shape == warmup else f"The shape: {shape}. The warmup: {warmup}"
    (least, most), epochs = run.gpu_hours, f"{run.tokens / unique:.3g} of {unique:,.0f} unique tokens"
    return {
        "Model": f"{model.parameters:,} active parameters with {model.vocab_size:,} ids. {size}.",
        "Epochs": f"{epochs}, in {chosen['max_steps']:,} steps. {length}.",
        "Batch": f"{chosen['global_batch_tokens']:,} tokens in rows of {text.seq_len:,}. {batch}, fitted to the GPUs.",
        "Learning rate": f"{chosen['learning_rate']:g}. {rate}.",
        "Schedule": f"{chosen['lr_scheduler_type']}, after {chosen['warmup_steps']:,} steps of warmup. {schedule}.",
        "Weight decay": f"{chosen['weight_decay']:g}. {source('weight_decay', decay)}.",
        "GPU hours": f"About {least:,g} to {most:,g}, without validation and checkpoints. The layout is for "
        f"{run.gpus} x {hardware.card.name}, which take {most / run.gpus:,.1f} hours. For another, give --nodes.",
    } | ({} if allocator.law == PUBLISHED_LAW else {"Loss": f"About {run.sized.loss:.3f}, by {law}."})


def list_caveats(
    run: PlannedRun, allocator: Allocator, text: TrainingText, hours: float, training: TrainingConfig, has_sources: bool
) -> list[str]:
    """Return what the user should know before they trust the run."""
    model, unique, caveats = run.sized.model, text.unique_tokens, []
    epochs, is_published = run.tokens / unique, allocator.law == PUBLISHED_LAW
    worthwhile = allocator.find_worthwhile(hours) or run.sized
    if not allocator.tokens and max(worthwhile.hours, run.gpu_hours[1]) < 0.9 * hours:
        advice = "Find more text, mix in a related language, or adapt a trained model."
        caveats.append(
            f"Spending all {hours:,g} GPU hours would not help: with {'this' if len(allocator.models) == 1 else 'any'} "
            f"model, more of them would overfit this text or gain under {NEGLIGIBLE_GAIN:.1%} of the loss. "
            f"{advice if worthwhile.tokens >= unique else 'Take a larger model.'}"
        )
    if allocator.tokens and epochs > 2 * (most := rules.get_max_epochs(model.parameters, unique)):
        caveats.append(f"So many epochs will probably overfit. By the runs of {KIM}, about {most:.0f} are best.")
    if text.most_repeats > 1:
        passes = run.tokens / text.packed_tokens
        caveats.append(
            f"The rows are rehydrated: the run makes {passes:.3g} passes over them, and sees a document up to "
            f"{math.ceil(passes) * text.most_repeats} times. The rules assume that all text is repeated equally."
        )
    if has_sources:
        caveats.append("The weights and epochs of [[data.sources]] are not counted: the plan treats all text as one.")
    if not model.is_dense_decoder:
        caveats.append("Extrapolated: the rules were fitted on dense decoders, and this model may need other values.")
    if training.optim == "muon":
        caveats.append("Extrapolated: the rules are AdamW's. The weight decay gives their timescale at Muon's rate.")
    caveats += _list_extrapolations(model.parameters, run.tokens, unique, is_published)
    if is_published:
        return [
            *caveats,
            "No rule was fitted on your text. To take the size and epochs from runs on it, give --ladder.",
        ]
    return [*caveats, "The ladder's law is only as good as its forecast at this size. It sets no rate, batch or decay."]


def _list_extrapolations(parameters: int, tokens: float, unique_tokens: float, uses_published_law: bool) -> list[str]:
    """Return a sentence for each source whose own runs did not reach as far as this one."""
    values = {"parameters": parameters, "unique tokens": unique_tokens, "FLOPs": 6 * parameters * tokens}
    values["tokens per parameter"] = tokens / parameters
    ranges = {
        MUENNIGHOFF: {"parameters": (7e6, 9e9)} if uses_published_law else {},
        DEEPSEEK: {"FLOPs": (1e17, 2e19)},
        BERGSMA: {"parameters": (111e6, 3.3e9), "tokens per parameter": (20, 1280)},
        KIM: {"parameters": (150e6, 1.4e9), "unique tokens": (2e8, 1.7e9)} if tokens > unique_tokens else {},
    }
    sentences = []
    for source, own in ranges.items():
        if outside := [(what, low, high) for what, (low, high) in own.items() if not low <= values[what] <= high]:
            had = (f"{low:.4g} to {high:.4g} {what} (here {values[what]:.3g})" for what, low, high in outside)
            sentences.append(f"Extrapolated: the runs of {source} had {' and '.join(had)}.")
    return sentences
