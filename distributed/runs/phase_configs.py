"""`[[phases]]` as a list of configs, checked before anything heavy loads.

A phase keeps what it does not set from the phase before. That holds for the learning rate too: a phase without schedule
keys lengthens the schedule under way, and one with any starts a new schedule at the rate where the last one ended.
"""

import argparse
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from llm_foundry.distributed.run_config import MixtureSource, PretrainingConfig, TrainingPhase, read_sections
from llm_foundry.distributed.training.schedule import follow_schedule
from llm_foundry.distributed.training_config import BATCH_KEYS, ParallelConfig, TrainingConfig, require
from llm_foundry.shared.training.tracking_config import TrackingConfig
from llm_foundry.shared.utils.config import build, check_keys
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

_DECAY_KEYS = ("decay_ratio", "decay_steps", "decay_type")
SCHEDULE_KEYS = ("learning_rate", "lr_scheduler_type", "warmup_steps", "min_lr_rate", *_DECAY_KEYS)
_KEYS = {
    "data": ("sources",),
    "model": ("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters"),
    "training": (
        *(*SCHEDULE_KEYS, *BATCH_KEYS, "per_device_eval_batch_size", "gradient_checkpointing"),
        *("gradient_checkpointing_layers", "logging_steps", "eval_steps", "save_steps"),
    ),
    "parallel": tuple(each.name for each in fields(ParallelConfig)),
}
# A phase that sets the first of a pair drops the second, which would win or be refused.
_RIVALS = {"decay_ratio": "decay_steps", "gradient_accumulation_steps": "global_batch_tokens"}
_RIVALS |= {"global_batch_tokens": "gradient_accumulation_steps"}
_RIVALS |= {"gradient_checkpointing": "gradient_checkpointing_layers"}
_RIVALS |= {"gradient_checkpointing_layers": "gradient_checkpointing"}


@dataclass(frozen=True)
class _PhaseTable:
    """A phase as it is written, with its keys sorted into sections."""

    name: str | None
    steps: int
    data: dict[str, Any]
    model: dict[str, Any]
    training: dict[str, Any]
    parallel: dict[str, Any]

    @classmethod
    def parse(cls, table: dict[str, Any], where: str) -> "_PhaseTable":
        check_keys(table, ["name", "steps", *_KEYS, *(key for keys in _KEYS.values() for key in keys)], where)
        values = {"name": table.get("name"), "steps": table["steps"]}
        for section, keys in _KEYS.items():
            require(isinstance(own := table.get(section, {}), dict), f"{where}: {section} must be a section.")
            check_keys(own, keys, f"{where} {section}")
            if twice := own.keys() & table.keys():
                raise UserError(
                    f"{where}: {min(twice)} is given twice, once as {section}.{min(twice)}. Keep to one form."
                )
            values[section] = {key: table[key] for key in keys if key in table} | own
        return build(cls, values, where)

    @property
    def starts_schedule(self) -> bool:
        return bool(self.training.keys() & SCHEDULE_KEYS)


@contextmanager
def naming_phase(phase: TrainingPhase | None) -> Iterator[None]:
    """Put the phase before the message of a mistake."""
    try:
        yield
    except UserError as error:
        raise (UserError(f"In {phase}: {error}") if phase else error) from None


def split_phases(config: PretrainingConfig) -> list[PretrainingConfig]:
    """Return a config for each phase. A run without phases has just its own."""
    tables = [_PhaseTable.parse(table, f"Phase {number}") for number, table in enumerate(config.phases, 1)]
    if tables and not config.dummy_seq_len:
        has_data = bool(config.sources or config.sources_file)
        advice = "Give --datasets, or sources in the first phase."
        require(has_data or bool(tables[0].data), f"There is nothing to train on. {advice}")
        unused = "so no phase would read --datasets, --sources or [[data.sources]]. Remove one of them."
        require(not (has_data and tables[0].data), f"The first phase has sources, {unused}")
        if config.limit_epochs:
            log.warning("--limit-epochs shortens no phase. Check each one's epochs in the log.")
    configs: list[PretrainingConfig] = []
    stated_rate = config.training.learning_rate
    for index, table in enumerate(tables):
        before = configs[-1] if configs else config
        phase = _place_phase(table, before.phase, tables[index + 1 :])
        stated_rate = table.training.get("learning_rate", stated_rate)
        with naming_phase(phase):
            training = _change_training(before.training, table.training | {"max_steps": phase.steps[-1]})
            if table.starts_schedule and before.phase:
                training, phase = _continue_rate(training, phase, table, stated_rate, before)
                training = _scale_muon_rate(training, configs[0].training)
            if (table.starts_schedule or not index) and training.warmup_steps >= len(phase.schedule):
                log.warning(f"The warmup of {phase} covers its whole schedule, so the rate never reaches its height.")
            parallel = build(ParallelConfig, asdict(before.parallel) | table.parallel, "parallel")
            configs.append(_change_sources(replace(before, training=training, parallel=parallel, phase=phase), table))
    return configs or [config]


def read_phase_sections(
    args: argparse.Namespace, number: int | None
) -> tuple[dict[str, Any], TrainingConfig, ParallelConfig]:
    """Return what `read_sections` does, with one phase as if it were the whole run. That is enough for an estimate."""
    model, training, parallel = read_sections(args)
    if not (tables := args.sections.get("phases", [])):
        require(number is None, "--phase needs a --config with [[phases]].")
        return model, training, parallel
    if not (number and args.seq_len) or number > len(tables):
        raise UserError(f"The run has phases. Give --phase, from 1 to {len(tables)}, and that phase's --seq-len.")
    whole = PretrainingConfig(model, training, parallel, TrackingConfig(), [], [], None, Path(), phases=tables)
    own = split_phases(replace(whole, dummy_seq_len=1))[number - 1]
    assert own.phase
    positions = {key: value for changes in own.phase.rope for key, value in changes.items() if "rope" not in key}
    return model | positions, replace(own.training, max_steps=len(own.phase.steps)), own.parallel


def _place_phase(table: _PhaseTable, before: TrainingPhase | None, later: list[_PhaseTable]) -> TrainingPhase:
    first, rope = before.steps.stop if before else 1, [table.model] if table.model else []
    steps = range(first, first + table.steps)
    schedule = range(first, steps.stop + sum(each.steps for each in takewhile(lambda t: not t.starts_schedule, later)))
    if before is None:
        return TrainingPhase(1, table.name, steps, schedule, 0.0, rope)
    phase = replace(before, number=before.number + 1, name=table.name, steps=steps, rope=before.rope + rope)
    return replace(phase, schedule=schedule) if table.starts_schedule else phase


def _change_training(before: TrainingConfig, given: dict[str, Any]) -> TrainingConfig:
    dropped: dict[str, Any] = {rival: None for key, rival in _RIVALS.items() if key in given}
    checked = build(TrainingConfig, given, "training")
    training = replace(before, **dropped | {key: getattr(checked, key) for key in given})
    kind = training.lr_scheduler_type
    idle = [*_DECAY_KEYS] * (kind != "warmup_stable_decay") + ["min_lr_rate"] * kind.startswith("constant")
    if keys := [key for key in idle if key in given]:
        raise UserError(f'{keys[0]} does nothing with lr_scheduler_type = "{kind}". Set that to "warmup_stable_decay".')
    return training


def _scale_muon_rate(training: TrainingConfig, first: TrainingConfig) -> TrainingConfig:
    """Keep Muon's rate in the proportion to learning_rate that it has in the first phase."""
    rate = _round_rate(first.muon_learning_rate * training.learning_rate / first.learning_rate)
    return replace(training, muon_learning_rate=rate) if training.optim == "muon" else training


def _round_rate(rate: float) -> float:
    """Drop the error of floating point, which model cards would show."""
    return float(f"{rate:.14g}")


def _continue_rate(
    training: TrainingConfig, phase: TrainingPhase, table: _PhaseTable, stated_rate: float, before: PretrainingConfig
) -> tuple[TrainingConfig, TrainingPhase]:
    """Start a schedule where the last one ended. Only a warmup or a rate of the phase's own leads elsewhere."""
    assert before.phase
    length, warmup = len(before.phase.schedule), table.training.get("warmup_steps", 0)
    ended = _round_rate(
        before.training.learning_rate * follow_schedule(length, length, before.training, before.phase.warmup_from)[0]
    )
    rate = float(stated_rate) if warmup or "learning_rate" in table.training else ended
    if not rate:
        raise UserError(
            f"The learning rate has decayed to 0 by the end of {before.phase}. Give this phase warmup_steps to raise "
            'it again, or keep it up before with lr_scheduler_type = "constant" or min_lr_rate.'
        )
    if not warmup and not math.isclose(rate, ended):
        log.warning(f"The learning rate jumps from {ended:.3g} to {rate:.3g} as {phase} begins, which has no warmup.")
    return replace(training, learning_rate=rate, warmup_steps=int(warmup)), replace(phase, warmup_from=ended / rate)


def _change_sources(config: PretrainingConfig, table: _PhaseTable) -> PretrainingConfig:
    if not table.data:
        return config
    listed = table.data["sources"] if isinstance(table.data["sources"], list) else [table.data["sources"]]
    require(bool(listed), "sources is empty.")
    sources = [build(MixtureSource, {"path": each} if isinstance(each, str) else each, "sources") for each in listed]
    if config.dummy_seq_len:
        return config
    epochs = config.epochs if config.phase and config.phase.number == 1 else None
    return replace(config, sources=sources, weighted=[], sources_file=None, epochs=epochs)
