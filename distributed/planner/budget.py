"""A whole config from the unique tokens and the GPU hours: what plan.py does with --gpu-hours."""

import argparse
import json
import math
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llm_foundry.distributed.converting.writing import write_config
from llm_foundry.distributed.dataloader.mixture import open_row_datasets
from llm_foundry.distributed.modeling import architecture
from llm_foundry.distributed.modeling.families import DENSE
from llm_foundry.distributed.modeling.flops import count_active_parameters
from llm_foundry.distributed.modeling.width import check_scalable
from llm_foundry.distributed.planner import report, rules
from llm_foundry.distributed.planner.explanation import PlannedRun, TrainingText, explain, list_caveats
from llm_foundry.distributed.planner.hardware import Hardware
from llm_foundry.distributed.planner.ladder import FittedLadder
from llm_foundry.distributed.planner.sizing import (
    SEQ_LEN,
    WIDTHS,
    Allocator,
    Candidate,
    SizedRun,
    has_sizes,
    make_shape,
)
from llm_foundry.distributed.run_config import SECTIONS, read_sections
from llm_foundry.distributed.training_config import BATCH_KEYS, ParallelConfig, TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.models.tokenizer import hash_vocabulary, load_tokenizer
from llm_foundry.shared.tokens.dataset import get_max_length
from llm_foundry.shared.training.scaling_law import PUBLISHED_LAW
from llm_foundry.shared.utils.config import apply_overrides, override_sections
from llm_foundry.shared.utils.errors import UserError

MIN_STEPS = 20
_LENGTH_AND_BATCH = ("max_steps", "num_train_epochs", *BATCH_KEYS)
_LAYOUT = {*BATCH_KEYS, "gradient_checkpointing", "gradient_checkpointing_layers"} - {"global_batch_tokens"}


@dataclass(frozen=True)
class BudgetOptions:
    """The flags of plan.py that go with --gpu-hours."""

    max_extrapolation: float
    gpu_hours: float | None = None
    unique_tokens: int | None = None
    datasets: list[str] | None = None
    epochs: float | None = None
    ladder: Path | None = None
    output: Path | None = None
    overwrite: bool = False


def read_request(args: argparse.Namespace) -> tuple[TrainingConfig, dict[str, Any]]:
    """Apply --set to `args.sections`. Returns the [training] that they hold, and those of its keys that must stay."""
    override_sections(args.sections, args.set or [], SECTIONS, str(args.config or "--set"))
    if not (model := args.sections.setdefault("model", {})).keys() & {"hidden_size", "config_file", "name_or_path"}:
        model.setdefault("model_type", "llama")
    _, training, _ = read_sections(args)
    if "name_or_path" in model or training.is_partial:
        raise UserError("--gpu-hours is for training a whole model from scratch. Give --tokens instead.")
    given: dict[str, Any] = {}
    apply_overrides(given, args.set or [])
    kept = given.get("training", {})
    if keys := kept.keys() & {"max_steps", "num_train_epochs"}:
        raise UserError(f"With --gpu-hours, give --tokens or --epochs instead of training.{min(keys)}.")
    layout = kept.keys() & _LAYOUT
    if keys := {*layout, *given.get("parallel", ())}:
        raise UserError(f"--gpu-hours chooses the layout. To change {min(keys)}, give it to train.py --set.")
    if training.base_width:
        if "learning_rate" not in args.sections["training"]:
            raise UserError("training.base_width needs the training.learning_rate that you tuned at that width.")
        kept["learning_rate"] = training.learning_rate
    return training, {key: value for key, value in kept.items() if value is not None}


def measure_text(section: dict[str, Any], budget: BudgetOptions, options: report.PlannerOptions) -> TrainingText:
    if not budget.datasets and (given := budget.unique_tokens):
        tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else None
        size = report.find_vocab_size(section, tokenizer)
        config = architecture.build_config_without_tokenizer(section, size).get_text_config()
        is_limited = has_sizes(section) or "max_position_embeddings" in section
        seq_len = options.seq_len or (report.get_default_seq_len(config) if is_limited else SEQ_LEN)
        return TrainingText(given, given, seq_len, size, None if tokenizer is None else hash_vocabulary(tokenizer))
    datasets = open_row_datasets(budget.datasets or [])
    if not budget.unique_tokens and (unknown := [each.folder for each in datasets if each.unique_tokens is None]):
        raise UserError(
            f"The unique tokens of these rehydrated rows of {unknown[0]} are unknown. Give --unique-tokens."
        )
    if (seq_len := get_max_length(datasets)) != (options.seq_len or seq_len):
        raise UserError(f"The rows of --datasets have {seq_len:,} tokens. Leave out --seq-len.")
    unique = budget.unique_tokens or sum(each.unique_tokens or 0 for each in datasets)
    packed = sum(len(each) * each.tokens_per_row for each in datasets)
    encoded_with, repeats = datasets[0].manifest["tokenizer"], max(each.most_repeats for each in datasets)
    fill = packed / sum(map(len, datasets)) / seq_len
    return TrainingText(unique, packed, seq_len, encoded_with["vocab_size"], encoded_with["hash"], fill, repeats)


@dataclass(frozen=True)
class BudgetPlanner:
    """Chooses a run's settings for given text and hardware."""

    training: TrainingConfig
    kept: dict[str, Any]
    """Keys of [training] that the user has fixed."""
    text: TrainingText
    hardware: Hardware
    options: report.PlannerOptions

    def list_models(self, section: dict[str, Any]) -> list[Candidate]:
        """Return the user's model if it has sizes, and else one for each width."""
        if has_sizes(section):
            return [self._measure(section)]
        positions = {"max_position_embeddings": max(self.text.seq_len, SEQ_LEN)}
        return [self._measure(section | make_shape(width) | positions | section) for width in WIDTHS]

    def _build_config(self, section: dict[str, Any]) -> Any:
        return architecture.build_config_without_tokenizer(section, self.text.vocab_size)

    def _measure(self, section: dict[str, Any]) -> Candidate:
        check_scalable(config := self._build_config(section), self.training.base_width)
        model = build_empty_model(config)
        flops, mfu = report.count_flops(model, self.text.seq_len), report.get_mfu(model, self.options.mfu)
        tokens_per_hour = 3600 * self.hardware.card.flops * mfu / flops * self.text.fill
        sizes = count_active_parameters(model), config.get_text_config().vocab_size
        return Candidate(section, *sizes, tokens_per_hour, config.model_type in DENSE)

    def plan(self, allocator: Allocator, hours: float) -> PlannedRun:
        """Return a run whose higher estimate, with traffic and recomputation, is within the hours."""
        usable = hours
        while sized := allocator.find_worthwhile(usable):
            if (run := self._configure(sized)).gpu_hours[1] <= hours:
                return run
            usable = sized.hours * hours / run.gpu_hours[1] * 0.99
        raise UserError(
            f"{allocator.tokens:,.0f} tokens take more than {hours:,g} GPU hours. Raise those, or take fewer."
        )

    def _configure(self, sized: SizedRun) -> PlannedRun:
        model, text = sized.model, self.text
        unset: dict[str, Any] = dict.fromkeys(("gradient_accumulation_steps", "max_steps", "num_train_epochs"))
        training = replace(self.training, **unset, global_batch_tokens=self.kept.get("global_batch_tokens"))
        options = replace(self.options, tokens=math.ceil(sized.tokens / text.fill), seq_len=text.seq_len)
        empty = build_empty_model(self._build_config(model.section))
        found = report.estimate_run(empty, [], training, ParallelConfig(), self.hardware, options)
        suggested, sections = found["estimates"]["suggested"], {"training": {}, "parallel": dict[str, Any]()}
        for name, value in suggested["settings"].items():
            section, key = name.split(".")
            sections[section][key] = value
        layout = sections["training"]
        if (steps := layout["max_steps"]) < MIN_STEPS:
            raise UserError(
                f"The text and the hours give only {steps} step(s) of {layout['global_batch_tokens']:,} tokens. "
                "Take more of either, fewer GPUs or shorter rows."
            )
        if self.kept.get("warmup_steps", 0) >= steps:
            raise UserError(f"training.warmup_steps would cover all of the run's {steps:,} steps. Lower or remove it.")
        tokens = steps * layout["global_batch_tokens"] * text.fill
        rate = self.kept.get("learning_rate", found["estimates"]["learning_rate"])
        timescale = rules.suggest_timescale(model.parameters, tokens, text.unique_tokens, steps)
        decay = 1 / (timescale * (training.muon_learning_rate if training.optim == "muon" else rate))
        chosen = {"learning_rate": rate, "weight_decay": float(f"{decay:.2g}"), "lr_scheduler_type": "linear"}
        sections["training"] = chosen | {"warmup_steps": steps // 10, "min_lr_rate": 0.0} | self.kept | layout
        return PlannedRun(sized, tokens, timescale, sections, found["gpus"], suggested["gpu_hours"])


def plan_budget(
    args: argparse.Namespace, hardware: Hardware, budget: BudgetOptions, options: report.PlannerOptions
) -> None:
    """Print the run that the text and the hours allow, with the reason for each value, and write its config."""
    training, kept = read_request(args)
    ladder = FittedLadder.read(budget.ladder) if budget.ladder else None
    text, hours = measure_text(args.sections["model"], budget, options), budget.gpu_hours or 0
    planner = BudgetPlanner(training, kept, text, hardware, options)
    tokens = budget.epochs * text.unique_tokens if budget.epochs else options.tokens
    law = ladder.law if ladder else PUBLISHED_LAW
    allocator = Allocator(law, planner.list_models(args.sections["model"]), text.unique_tokens, tokens)
    if ladder:
        ladder.check_tokenizer(text)
    run = planner.plan(allocator, hours)
    if ladder:  # leaving hours unspent also rests on the law's word about a larger run
        for sized in (run.sized, allocator.find_best(hours) or run.sized):
            ladder.check_reach(sized, budget.max_extrapolation)

    sections = _merge_sections(args.sections, run)
    reasons = explain(run, allocator, text, hardware, kept, training)
    caveats = list_caveats(run, allocator, text, hours, training, bool(args.sections.get("data")))
    caveats += ladder.list_caveats(run.sized, text) if ladder else []
    lines = [line for name, why in reasons.items() for line in _wrap(why, f"{name}:".ljust(15))]
    lines += ["", *(line for caveat in caveats for line in _wrap(caveat, "- "))]
    if budget.output:
        write_config(budget.output, lines, sections, budget.overwrite)
    figures = {"parameters": run.sized.model.parameters, "tokens": round(run.tokens), "gpus": run.gpus}
    figures |= {"unique_tokens": round(text.unique_tokens)}
    result = figures | {"gpu_hours": run.gpu_hours, "reasons": reasons, "caveats": caveats, "config": sections}
    print(json.dumps(result, indent=2) if options.json else "\n".join(lines))


def _merge_sections(given: dict[str, Any], run: PlannedRun) -> dict[str, Any]:
    """Return the user's config with the run's model, and with its settings in place of the user's."""
    own = {key: value for key, value in given.get("training", {}).items() if key not in _LENGTH_AND_BATCH}
    training = {"save_total_limit": 2, "eval_max_rows": 2000} | own | run.sections["training"]
    parallel = given.get("parallel", {}) | run.sections["parallel"]
    return given | {"model": run.sized.model.section, "training": training, "parallel": parallel}


def _wrap(text: str, label: str) -> list[str]:
    return textwrap.wrap(text, 116, initial_indent=label, subsequent_indent=" " * len(label))
