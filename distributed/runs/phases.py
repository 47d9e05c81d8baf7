"""The plan of a whole run, as a plan for each of its phases. Without `[[phases]]` there is just one.

Each phase starts from the checkpoint at the end of the one before, as a restarted job would. All are planned before the
first step, so that no mistake in a late phase waits for weeks to show.
"""

import math
from dataclasses import asdict, dataclass, replace
from itertools import chain, groupby
from typing import Any

from llm_foundry.distributed.checkpointing.history import POSITION_KEYS
from llm_foundry.distributed.checkpointing.loader import Checkpoint, find_checkpoint, get_step_folder
from llm_foundry.distributed.dataloader.mixture import open_validation_datasets
from llm_foundry.distributed.run_config import PretrainingConfig, TrainingPhase
from llm_foundry.distributed.runs.outlines import (
    Outline,
    find_batch_ranks,
    find_last_shared,
    make_outline,
    read_learning_rates,
)
from llm_foundry.distributed.runs.phase_configs import naming_phase
from llm_foundry.distributed.training.inputs import open_training_data
from llm_foundry.distributed.training.plan import TrainingPlan, make_plan
from llm_foundry.shared.stages.manifest import Manifest
from llm_foundry.shared.tokens.dataset import get_max_length
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log


@dataclass(frozen=True)
class RunPlan:
    """What a run is, and what is left of it."""

    left: list[tuple[PretrainingConfig, TrainingPlan]]
    """The phase under way and those after it. A later plan's `start` is a checkpoint that is still to be written."""
    phases: list[TrainingPlan]
    """Every phase, for its data and its checksums."""
    settings: dict[str, Any]
    summary: list[str]
    """Lines for the log."""

    @property
    def first(self) -> TrainingPlan:
        return self.left[0][1]

    @property
    def last(self) -> TrainingPlan:
        return self.left[-1][1]


def plan_run(configs: list[PretrainingConfig], ranks: int, own: Checkpoint | None, stored: Manifest | None) -> RunPlan:
    """Plan and check all phases. `own` is the run's newest checkpoint, and `stored` the output folder's job."""
    phases = [config.phase for config in configs if config.phase]
    if own and ("phases" in own.record) != bool(phases):
        had, has = ("without", "with") if phases else ("with", "without")
        advice = f"To go on from it {has} them, give it as --branch-from, with another --checkpoint."
        raise UserError(f"{own.folder} belongs to a run {had} phases. {advice}")
    if not phases:
        plan = make_plan(configs[0], ranks, own, stored)
        return RunPlan([(configs[0], plan)], [plan], plan.settings, plan.describe_data())
    configs = _share_out_validation(configs)
    batch_ranks = [find_batch_ranks(config, own, ranks) for config in configs]
    sized = [_count_batch_ranks(config, each, ranks) for config, each in zip(configs, batch_ranks, strict=True)]
    alone = _plan_each_alone(configs, sized)
    outlines = list(map(make_outline, phases, alone, batch_ranks))
    left = _chain_plans(configs, sized, own and find_last_shared(own, outlines), stored)
    last = left[-1][1]
    for index, (config, plan) in enumerate(left):
        later = [asdict(stream) for stream in last.streams[len(plan.streams) :]]
        record = {"phases": outlines, "later_streams": later}
        left[index] = config, replace(plan, paths=last.paths, phase_record=record)
    settings = {key: value for key, value in last.settings.items() if key != "phase"}
    settings["phases"] = {str(number): each for number, each in enumerate(map(_get_own_settings, phases, alone), 1)}
    return RunPlan(left, alone, settings, list(chain(*map(_describe_phase, phases, alone, outlines))))


def _share_out_validation(configs: list[PretrainingConfig]) -> list[PretrainingConfig]:
    """Hold each validation set back until the training rows are as long as its own, or as long as they will get."""
    specs, lengths = configs[0].validation, list[int]()
    needed = [get_max_length(open_validation_datasets([spec])) for spec in specs]
    for config in configs:
        with naming_phase(config.phase):
            lengths.append(max([*lengths, get_max_length(open_training_data(config))]))
    return [
        replace(config, validation=[s for s, n in zip(specs, needed, strict=True) if min(n, lengths[-1]) <= length])
        for config, length in zip(configs, lengths, strict=True)
    ]


def _count_batch_ranks(config: PretrainingConfig, began_with: int, ranks: int) -> int:
    """Return the ranks that a phase's batch is sized for. After a move, one that is given in tokens suits any."""
    context = config.parallel.context
    return context if config.training.global_batch_tokens and began_with != ranks else math.lcm(began_with, context)


def _plan_each_alone(configs: list[PretrainingConfig], sized_for: list[int]) -> list[TrainingPlan]:
    """Plan each phase as if nothing had been trained, which checks it and gives what no checkpoint has a say in."""
    plans = []
    for config, ranks in zip(configs, sized_for, strict=True):
        with naming_phase(config.phase):
            plans.append(plan := make_plan(replace(config, branch_from=None), ranks, None, None))
            if plan.settings["tokenizer"] != plans[0].settings["tokenizer"]:
                raise UserError(f"{config.sources[0].path} was encoded with another tokenizer than the first phase's.")
        assert config.phase
        _warn_of_other_epochs(config.phase, plan)
    return plans


def _warn_of_other_epochs(phase: TrainingPhase, plan: TrainingPlan) -> None:
    """A phase's steps fix its length. So epochs hold only beside a source with a weight, which fills the rest."""
    stream = plan.streams[-1]
    taken = stream.count_rows_before(len(phase.steps) + 1)
    for source, size, rows in zip(plan.mixture.sources, stream.sizes, taken, strict=True):
        if source.epochs and not math.isclose(rows, source.epochs * size, rel_tol=0.05, abs_tol=stream.batch_rows):
            log.warning(f"The steps of {phase} take {rows / size:.3g} epochs of {source.path}, not {source.epochs:g}.")


def _chain_plans(
    configs: list[PretrainingConfig], sized_for: list[int], own: Checkpoint | None, stored: Manifest | None
) -> list[tuple[PretrainingConfig, TrainingPlan]]:
    """Plan the phases that are left. One that has just ended is among them: its last step is logged after the save."""
    origin, left = configs[0].branch_from, []
    step = own.step if own else find_checkpoint(origin).step + 1 if origin else 1
    for config, ranks in zip(configs, sized_for, strict=True):
        if (config.training.max_steps or 0) < step and config is not configs[-1]:
            continue
        left.append((config, plan := make_plan(config, ranks, own, stored)))
        record = plan.to_record(ranks) | {"progress": {"step": plan.total_steps}}
        own = Checkpoint(get_step_folder(config.checkpoint, plan.total_steps), record)
    return left


def _get_own_settings(phase: TrainingPhase, plan: TrainingPlan) -> dict[str, Any]:
    """Return a phase's part of the fingerprint."""
    model = {key: value for key, value in plan.settings["model"].items() if key in POSITION_KEYS}
    own = {"steps": len(phase.steps), "schedule_steps": len(phase.schedule), "model": model}
    return own | {key: plan.settings[key] for key in ("training", "data")}


def _describe_phase(phase: TrainingPhase, plan: TrainingPlan, outline: Outline) -> list[str]:
    steps, stream, rate = phase.steps, plan.streams[-1], read_learning_rates(outline)
    warmed_up = min(max(phase.schedule.start + plan.settings["training"]["warmup_steps"], steps[0]), steps[-1])
    rates = " to ".join(text for text, _ in groupby(f"{rate(step):.3g}" for step in (steps[0], warmed_up, steps[-1])))
    head = (
        f"Steps {steps[0]:,} to {steps[-1]:,}, {phase}: {stream.batch_rows:,} rows of {plan.mixture.seq_len:,} tokens, "
        f"learning rate {rates}"
    )
    details = [f"{key} = {value}" for changes in phase.rope for key, value in changes.items()]
    details += plan.mixture.describe(stream.count_rows_before(len(steps) + 1))
    return [head, *(f"  {line}" for line in details)]
