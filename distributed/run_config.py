"""The config of a pretraining run: the file's sections and the flags, checked before anything heavy loads."""

import argparse
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llm_foundry.distributed.training_config import LoraSettings, ParallelConfig, TrainingConfig, require
from llm_foundry.shared.inputs.weights import WeightedInput, weigh_inputs
from llm_foundry.shared.training.tracking_config import TrackingConfig
from llm_foundry.shared.utils.config import build, check_keys, convert, override_sections
from llm_foundry.shared.utils.errors import UserError


@dataclass(frozen=True)
class MixtureSource:
    """One of `[[data.sources]]`."""

    path: str
    weight: float | None = None
    """Its share of the tokens, relative to the other weights."""
    epochs: float | None = None
    """How many times it is seen in the whole run. Beside a weight, that sets the run's length."""

    def __post_init__(self) -> None:
        given = [value for value in (self.weight, self.epochs) if value is not None]
        if not all(value > 0 for value in given):
            raise UserError(f"data.sources: the weight or epochs of {self.path} must be above 0.")


@dataclass(frozen=True)
class TrainingPhase:
    """One of `[[phases]]`: its place in the run, and its settings that no section holds."""

    number: int
    """Counted from 1."""
    name: str | None
    steps: range
    schedule: range
    """The steps of the learning rate schedule that it is part of."""
    warmup_from: float
    """Where that schedule's warmup starts, as a share of its highest rate."""
    rope: list[dict[str, Any]]
    """The changes to the model's positions that it and the phases before it make, in order."""

    def __str__(self) -> str:
        return f"phase {self.number}" + (f" ({self.name})" if self.name else "")


@dataclass(frozen=True)
class PretrainingConfig:
    """All settings of a pretraining run."""

    model: dict[str, Any]
    training: TrainingConfig
    parallel: ParallelConfig
    tracking: TrackingConfig
    sources: list[MixtureSource]
    validation: list[str]
    tokenizer: str | None
    checkpoint: Path
    branch_from: Path | None = None
    dummy_seq_len: int | None = None
    download_only: bool = False
    separate_runs: bool = False
    link_checkpoints: Path | None = None
    epochs: float | None = None
    """Of the first source."""
    limit_epochs: bool = False
    weighted: list[WeightedInput] = field(default_factory=list)
    """The parts of --weights. They become the sources' weights once the sizes of the data are known."""
    sources_file: Path | None = None
    """Of --sources. It is read as the run starts, since an earlier job may write it."""
    phases: list[dict[str, Any]] = field(default_factory=list)
    """The tables of `[[phases]]`. runs/phase_configs.py makes a config of each."""
    phase: TrainingPhase | None = None
    """Set in the config of a single phase."""


SECTIONS = ("model", "training", "lora", "parallel", "data", "tracking", "phases")


def read_sections(
    args: argparse.Namespace, default_type: str = "roberta", **replaced: Any
) -> tuple[dict[str, Any], TrainingConfig, ParallelConfig]:
    """Apply --set to `args.sections`, and return the model and how it is trained. `replaced` are training keys."""
    sections, where = args.sections, str(args.config or "--set")
    phases = _override_with_phases(sections, args.set or [], where)
    model, training, parallel = (sections.get(name, {}) for name in ("model", "training", "parallel"))
    require(bool(model), "The run has no [model]. Give --config a file that has one.")
    if not model.keys() & {"model_type", "name_or_path", "config_file"}:
        model["model_type"] = default_type
    training |= _drop_unset(**replaced)
    if training.get("max_steps") == -1:  # TrainingArguments' word for "go by the epochs"
        del training["max_steps"]
    if phases:
        total = sum(phase["steps"] for phase in phases)
        problem = f"The phases have {total:,} steps, and training.max_steps or num_train_epochs gives another length"
        agrees = training.setdefault("max_steps", total) == total and not training.get("num_train_epochs")
        require(agrees, f"{problem}. Remove that key or give it that sum. --set phases.1.steps=N changes a phase.")
    training = build(TrainingConfig, training, f"{where} [training]")
    if "lora" in sections:
        training = replace(training, lora=build(LoraSettings, sections["lora"], f"{where} [lora]"))
    return model, training, build(ParallelConfig, parallel, f"{where} [parallel]")


def _override_with_phases(sections: dict[str, Any], assignments: list[str], where: str) -> list[dict[str, Any]]:
    """Apply --set, which finds a phase by its number or its name, and return the phases."""
    phases: list[dict[str, Any]] = sections.pop("phases", [])
    is_list = isinstance(phases, list) and all(isinstance(phase, dict) for phase in phases)
    require(is_list, f"{where}: write each phase as [[phases]], in double brackets.")
    keys = {str(phase.get("name", number)): phase for number, phase in enumerate(phases, 1)}
    require(len(keys) == len(phases), f"{where}: two phases have the same name.")
    sections["phases"] = keys | {str(number): phase for number, phase in enumerate(phases, 1)}
    override_sections(sections, assignments, SECTIONS, where)
    tables = sections.pop("phases")
    while isinstance(added := tables.get(str(len(phases) + 1)), dict):
        phases.append(added)
    if unknown := [key for key, table in tables.items() if not any(table is phase for phase in phases)]:
        advice = f"Write phases.N.KEY=VALUE, with a phase's name or number. {len(phases) + 1} adds a phase."
        raise UserError(f"--set: there is no phase '{unknown[0]}'. {advice}")
    for number, phase in enumerate(phases, 1):
        require("steps" in phase, f"{where}: phase {number} needs steps.")
        phase["steps"] = convert(phase["steps"], int, f"{where} phase {number}: steps")
        require(phase["steps"] > 0, f"{where} phase {number}: steps must be above 0.")
    if phases:
        _refuse_overridden(assignments, phases[0])
        sections["phases"] = phases
    return phases


def _refuse_overridden(assignments: list[str], first: dict[str, Any]) -> None:
    """Refuse a --set that the first phase, and so every phase, would override. A sweep would repeat one run."""
    for name in (each.partition("=")[0].strip() for each in assignments):
        section, _, key = name.partition(".")
        is_nested = isinstance(own := first.get(section), dict) and key in own
        if section in ("model", "training", "parallel") and (is_nested or key in first):
            instead = f"phases.1.{name if is_nested else key}"
            raise UserError(f"--set {name} would do nothing, since the first phase has that key. Set {instead}.")


def resolve_config(args: argparse.Namespace) -> PretrainingConfig:
    default_type, where = "phi3" if args.is_phi3 else "roberta", str(args.config or "--set")
    model, training, parallel = read_sections(args, default_type, seed=args.seed, masking_prob=args.masking_prob)
    if args.is_phi3 and model.get("model_type", "phi3") != "phi3":
        raise UserError(f"--is-phi3 contradicts the model_type in {where}.")
    if (link := args.link_checkpoints) and link.exists() and not link.is_symlink():
        raise UserError(f"--link-checkpoints {link} exists, and is no link. Choose another name.")
    data, tracking = (args.sections.get(name, {}) for name in ("data", "tracking"))
    wandb = _drop_unset(project=args.wandb_project, entity=args.wandb_entity)
    tracking = TrackingConfig.from_section(tracking | wandb, where)
    if args.wandb_project:
        tracking = replace(tracking, report_to=[*tracking.report_to, "wandb"])
    return PretrainingConfig(
        model=model,
        training=training,
        parallel=parallel,
        tracking=tracking,
        sources=_read_sources(args, data, where),
        validation=[] if args.dummy_data else args.validation or [],
        tokenizer=args.tokenizer,
        checkpoint=args.checkpoint,
        branch_from=args.branch_from,
        dummy_seq_len=args.dummy_data,
        download_only=args.download_only,
        separate_runs=args.separate_runs,
        link_checkpoints=args.link_checkpoints,
        epochs=args.epochs,
        limit_epochs=args.limit_epochs,
        weighted=[] if args.dummy_data else weigh_inputs(args.datasets or [], args.weights, "--datasets"),
        sources_file=None if args.dummy_data else args.sources,
        phases=args.sections.get("phases", []),
    )


def _drop_unset(**flags: Any) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}


def parse_sources(data: Any, where: str) -> list[MixtureSource]:
    require(isinstance(data, dict), f"{where}: write each source as [[data.sources]].")
    check_keys(data, ["sources"], f"{where} [data]")
    listed = data.get("sources", [])
    require(isinstance(listed, list), f"{where}: write each source as [[data.sources]], in double brackets.")
    return [build(MixtureSource, source, f"{where} [[data.sources]]") for source in listed]


def _read_sources(args: argparse.Namespace, data: dict[str, Any], where: str) -> list[MixtureSource]:
    sources = parse_sources(data, where)
    require(not (args.sources and args.datasets), "Give --sources or --datasets, and not both.")
    if args.dummy_data or args.datasets:
        return [MixtureSource(path) for path in (["dummy data"] if args.dummy_data else args.datasets)]
    advice = "Give --datasets, or [[data.sources]] in --config."
    require(bool(sources or args.sources or "phases" in args.sections), f"There is nothing to train on. {advice}")
    return sources
