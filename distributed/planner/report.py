"""The report that plan.py prints, as text or JSON."""

import json
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from llm_foundry.distributed.modeling import architecture
from llm_foundry.distributed.modeling.checks import check_context_parallel
from llm_foundry.distributed.modeling.flops import count_active_parameters, count_flops_per_token
from llm_foundry.distributed.modeling.freezing import freeze_weights
from llm_foundry.distributed.modeling.weights import fetch_new_tokens
from llm_foundry.distributed.planner.auto import complete_layout
from llm_foundry.distributed.planner.hardware import Hardware
from llm_foundry.distributed.planner.layouts import PARALLEL_KEYS, TRAINING_KEYS, CostEstimator, StepCost, get_usual_mfu
from llm_foundry.distributed.planner.rules import suggest_rate_and_batch
from llm_foundry.distributed.planner.workload import ModelSizes, Workload
from llm_foundry.distributed.training.batch_size import check_global_batch
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.models.tokenizer import get_vocab_size, load_tokenizer
from llm_foundry.shared.utils.errors import UserError

MAX_NODES = 256


@dataclass(frozen=True)
class PlannerOptions:
    """The flags of plan.py that are not about hardware."""

    tokens: int | None = None
    seq_len: int | None = None
    tokenizer: str | None = None
    nodes: int | None = None
    mfu: float | None = None
    json: bool = False
    phase: int | None = None


def get_default_seq_len(config: Any) -> int:
    return min(getattr(config, "max_position_embeddings", None) or 4096, 4096) // 64 * 64 or 2


def find_vocab_size(section: dict[str, Any], tokenizer: Any | None) -> int:
    """Return the fewest ids that the model needs."""
    return get_vocab_size(tokenizer) if tokenizer else 1 if section.keys() & {"vocab_size", "name_or_path"} else 32_000


def count_flops(model: Any, seq_len: int) -> float:
    if not (flops := count_flops_per_token(model, seq_len)):
        kind = model.config.get_text_config().model_type
        raise UserError(f"plan.py cannot count the work of {kind}. Measure it with train.py --dummy-data.")
    return flops


def get_mfu(model: Any, given: float | None) -> float:
    if given == 0:
        raise UserError("--mfu must be above 0.")
    return given or get_usual_mfu(model)


def make_report(
    section: dict[str, Any],
    training: TrainingConfig,
    parallel: ParallelConfig,
    hardware: Hardware,
    options: PlannerOptions,
) -> dict[str, Any]:
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else None
    size = find_vocab_size(section, tokenizer)
    if tokenizer:
        model = build_empty_model(architecture.build_model_config(section, size, tokenizer))
    else:
        model = build_empty_model(architecture.build_config_without_tokenizer(section, size))
    size = model.config.get_text_config().vocab_size
    new_tokens = _find_new_tokens(section, size) if "new_tokens" in training.train_only else []
    return estimate_run(model, new_tokens, training, parallel, hardware, options)


def estimate_run(
    model: Any,
    new_tokens: list[int],
    training: TrainingConfig,
    parallel: ParallelConfig,
    hardware: Hardware,
    options: PlannerOptions,
) -> dict[str, Any]:
    """Return the report for a model on the meta device."""
    config = model.config.get_text_config()
    seq_len = options.seq_len or get_default_seq_len(config)
    architecture.check_row_length(model.config, seq_len)
    check_context_parallel(model.config, training, parallel.context, [seq_len])
    counts = {"parameters": model.num_parameters(), "active_parameters": count_active_parameters(model)}
    freeze_weights(model, training, new_tokens, torch.device("cpu"))
    count_flops(model, seq_len)  # refuses a model whose work is unknown
    mfu = get_mfu(model, options.mfu)
    if not (tokens := options.tokens or (training.max_steps or 0) * (training.global_batch_tokens or 0)):
        raise UserError("Give --tokens, or training.max_steps and training.global_batch_tokens.")
    rate, batch = suggest_rate_and_batch(config.num_hidden_layers, config.hidden_size, seq_len, tokens)
    estimator = CostEstimator(model, training, new_tokens, seq_len)
    work = Workload(ModelSizes.from_model(model), training, parallel, 1, seq_len)
    configured, best = _search(estimator, work, hardware, mfu, options.nodes, batch)
    try:
        check_global_batch(configured.step_tokens, seq_len, configured.row_groups)
        chosen = complete_layout(estimator, configured, hardware)
        as_configured = _summarize_cost(estimator.estimate(chosen, hardware, mfu), tokens)
    except UserError as error:
        as_configured = {"problem": str(error)}
    return {
        **counts,
        "trained_parameters": work.sizes.trained,
        "vocabulary": config.vocab_size,
        "tokens": tokens,
        "seq_len": seq_len,
        "gpus": configured.ranks,
        "assumed": {"card": hardware.card.name, "gibibytes": hardware.card.gibibytes, "mfu": mfu}
        | {key: getattr(hardware, key) for key in ("per_node", "node_gbits", "network_gbits")},
        "estimates": {
            "as_configured": as_configured,
            "suggested": _add_set_flags(_summarize_cost(best, tokens), training, options.phase),
            "learning_rate": float(f"{rate:.2g}"),
            "global_batch_tokens": batch,
        },
    }


def _find_new_tokens(section: dict[str, Any], vocab_size: int) -> list[int]:
    """Return the model's new tokens. If it has none yet, they are those that a larger model.vocab_size adds."""
    if not (name := section.get("name_or_path")):
        return []
    own = architecture.load_pretrained_config(name).get_text_config().vocab_size
    return fetch_new_tokens(name) or list(range(own, vocab_size))


def _search(
    estimator: CostEstimator, work: Workload, hardware: Hardware, mfu: float, nodes: int | None, suggested_batch: int
) -> tuple[Workload, StepCost]:
    """Return the config's workload on the chosen GPUs, and the best layout there."""
    max_nodes = hardware.max_nodes or MAX_NODES
    if nodes and hardware.max_nodes and nodes > max_nodes:
        raise UserError(f"A job on this partition gets at most {max_nodes} node(s).")
    left_open: dict[str, Any] = dict.fromkeys(PARALLEL_KEYS)
    parallel = replace(work.parallel, **left_open, cpu_offload=False)
    unset: dict[str, Any] = dict.fromkeys((*TRAINING_KEYS, "gradient_accumulation_steps"))
    for count in [nodes] if nodes else [1 << shift for shift in range(max_nodes.bit_length())]:
        ranks = count * hardware.per_node
        # Every rank needs whole rows, so a batch that does not divide moves to the nearest that does.
        unit = replace(work, ranks=ranks).row_groups * work.seq_len
        batch = max(1, round((work.training.global_batch_tokens or suggested_batch) / unit)) * unit
        training = replace(work.training, **unset, global_batch_tokens=batch)
        if nodes or ranks % parallel.context == 0:
            best = estimator.find_best(Workload(work.sizes, training, parallel, ranks, work.seq_len), hardware, mfu)
            if best.fits:
                return replace(work, ranks=ranks), best
    advice = "Take more or larger GPUs, a smaller model or shorter rows, or share long rows with parallel.context."
    raise UserError(f"No layout fits on {ranks} x {hardware.card.name}. {advice}")


def _summarize_cost(cost: StepCost, tokens: int) -> dict[str, Any]:
    work, training, parallel = cost.work, cost.work.training, cost.work.parallel
    steps = -(-tokens // work.step_tokens)
    settings = {f"parallel.{key}": getattr(parallel, key) for key in (*PARALLEL_KEYS, "cpu_offload")}
    settings |= {f"training.{key}": getattr(training, key) for key in TRAINING_KEYS}
    if work.recomputed in (0, len(work.sizes.dense)):  # gradient_checkpointing says it, and can then be changed alone
        del settings["training.gradient_checkpointing_layers"]
    return {
        "settings": settings | {"training.global_batch_tokens": work.step_tokens, "training.max_steps": steps},
        "layout": work.describe_layout(),
        "recomputed_layers": work.recomputed,
        "accumulation": work.accumulation,
        "fits": cost.fits,
        "gibibytes": {
            key: round(size / 2**30, 2) for key, size in (asdict(cost.memory) | {"total": cost.memory.total}).items()
        },
        "gpu_hours": [round(seconds * steps * work.ranks / 3600, 2) for seconds in cost.seconds],
        "scaling_efficiency": [round(cost.compute_seconds / seconds, 2) for seconds in cost.seconds],
    }


def _add_set_flags(summary: dict[str, Any], training: TrainingConfig, phase: int | None) -> dict[str, Any]:
    """Add the words for --set, which must agree with the rest of the user's config."""
    settings = dict(summary["settings"])
    if training.gradient_accumulation_steps:
        del settings["training.global_batch_tokens"]
        settings["training.gradient_accumulation_steps"] = summary["accumulation"]
    if training.gradient_checkpointing_layers is not None:
        settings["training.gradient_checkpointing_layers"] = summary["recomputed_layers"]
    notes = []
    if phase:
        settings["training.steps"] = settings.pop("training.max_steps")
        settings = {f"phases.{phase}.{key.partition('.')[2]}": value for key, value in settings.items()}
        notes.append("Later phases keep these keys, unless they set their own.")
    # In a phase, either key would start a new schedule.
    for key, most in () if phase else (("warmup_steps", 0.1), ("decay_steps", 0.5)):
        if (getattr(training, key) or 0) > (limit := math.ceil(most * settings["training.max_steps"])):
            settings[f"training.{key}"] = limit
            notes.append(f"For this length, training.{key} is shortened from {getattr(training, key):,} to {limit:,}.")
    return summary | {"set": [f"{key}={str(value).lower()}" for key, value in settings.items()], "notes": notes}


def print_plan(
    section: dict[str, Any],
    training: TrainingConfig,
    parallel: ParallelConfig,
    hardware: Hardware,
    options: PlannerOptions,
) -> None:
    report = make_report(section, training, parallel, hardware, options)
    if options.json:
        print(json.dumps(report, indent=2))
        return
    estimates, gpus = report["estimates"], report["gpus"]
    print(f"Parameters: {report['parameters']:,}, of which {report['active_parameters']:,} are active")
    if training.is_partial:
        print(f"Trained:    {report['trained_parameters']:,}")
    print(f"Tokens:     {report['tokens']:,} in rows of {report['seq_len']:,}, from {report['vocabulary']:,} ids")
    print(f"GPUs:       {gpus} x {hardware.card.name} of {hardware.card.gibibytes} GiB, {hardware.per_node} to a node")
    print(
        f"\nAll that follows is an ESTIMATE. It assumes {report['assumed']['mfu']:.0%} MFU on one GPU, "
        f"{hardware.node_gbits:,} Gbit/s within a node, {hardware.network_gbits:,} between nodes,\n"
        f"and {parallel.gpu_memory_utilization:.0%} of the memory for tensors. "
        "Ranges go from the best overlap of traffic to none."
    )
    titles = {"as_configured": "As train.py would run it", "suggested": "The fastest, whatever the config says"}
    for key, title in titles.items():
        print(f"\n{title}:", *_format_lines(estimates[key], gpus), sep="\n  ")
    print("  --set", *estimates["suggested"]["set"])
    for note in estimates["suggested"]["notes"]:
        print(f"  {note}")
    if options.phase:
        return
    print(
        f"\nLearning rate: about {estimates['learning_rate']:.1e} with AdamW from scratch, at a global batch of about "
        f"{estimates['global_batch_tokens']:,} tokens. The config has {training.learning_rate:.1e}."
    )


def _format_lines(summary: dict[str, Any], gpus: int) -> list[str]:
    if "problem" in summary:
        return [summary["problem"]]
    memory, (least, most), (high, low) = dict(summary["gibibytes"]), summary["gpu_hours"], summary["scaling_efficiency"]
    total, settings = memory.pop("total"), summary["settings"]
    parts = ", ".join(f"{name} {size:.1f}" for name, size in memory.items())
    return [
        f"Layout:         {summary['layout']}",
        f"Memory per GPU: {total:.1f} GiB ({parts}), which {'fits' if summary['fits'] else 'DOES NOT FIT'}",
        f"Steps:          {settings['training.max_steps']:,} of {settings['training.global_batch_tokens']:,} tokens, "
        f"each {summary['accumulation']} x {settings['training.per_device_train_batch_size']} rows per GPU",
        f"GPU hours:      {least:,.1f} to {most:,.1f}, so {least / gpus:,.1f} to {most / gpus:,.1f} hours on the clock",
        f"Scaling:        {high:.0%} to {low:.0%} of a step is computing",
    ]
