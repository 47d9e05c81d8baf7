"""A phase's outline: all that decides the updates of its steps. Each checkpoint records those of all phases.

A run continues only from a checkpoint up to which the outlines agree with the config's, step by step. So its model is
always the one that the config describes, however often that was edited.
"""

import math
from collections.abc import Callable
from typing import Any

from llm_foundry.distributed.checkpointing.history import get_training_settings
from llm_foundry.distributed.checkpointing.loader import Checkpoint, find_newest
from llm_foundry.distributed.run_config import PretrainingConfig, TrainingPhase
from llm_foundry.distributed.runs.phase_configs import SCHEDULE_KEYS
from llm_foundry.distributed.training.plan import TrainingPlan
from llm_foundry.distributed.training.schedule import follow_schedule
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.tokens.dataset import hash_datasets
from llm_foundry.shared.utils.config import diff_settings
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

Outline = dict[str, Any]
_OTHER_LENGTH = "the schedule has another length, which includes all later phases without a schedule key"


def make_outline(phase: TrainingPhase, plan: TrainingPlan, batch_ranks: int) -> Outline:
    training, stream = get_training_settings(plan.settings), plan.streams[-1]
    keys = {key: training.pop(key) for key in SCHEDULE_KEYS}
    del training["max_steps"]
    muon_ratio = float(f"{training.pop('muon_learning_rate') / keys['learning_rate']:.9g}")
    training |= {"muon_learning_rate / learning_rate": muon_ratio} if training["optim"] == "muon" else {}
    span = {"first_step": phase.schedule.start, "steps": len(phase.schedule), "warmup_from": phase.warmup_from}
    return {
        "last_step": plan.total_steps,
        "settings": training | {"rows in a batch": stream.batch_rows},
        "data": [stream.names, stream.rates, hash_datasets(plan.mixture.datasets)],
        "schedule": span | {"keys": keys},
        "batch_ranks": batch_ranks,
    }


def read_learning_rates(outline: Outline) -> Callable[[int], float]:
    """Return a phase's learning rate as a function of the step."""
    schedule = outline["schedule"]
    first, steps, lowest = (schedule[key] for key in ("first_step", "steps", "warmup_from"))
    training = TrainingConfig(**schedule["keys"])
    return lambda step: training.learning_rate * follow_schedule(step - first, steps, training, lowest)[0]


def find_batch_ranks(config: PretrainingConfig, own: Checkpoint | None, ranks: int) -> int:
    """Return the ranks that a phase's batch settings are meant for, so that a run keeps its batches when it moves."""
    if not (own and config.phase):
        return ranks
    recorded, training = own.record["phases"], config.training
    old = next((each for each in recorded if config.phase.steps.start <= each["last_step"]), recorded[-1])
    rows = training.count_batch_rows(ranks // config.parallel.context)
    was_adjusted = not training.global_batch_tokens and rows == old["settings"]["rows in a batch"]
    return ranks if was_adjusted else int(old["batch_ranks"])


def find_last_shared(newest: Checkpoint, outlines: list[Outline]) -> Checkpoint:
    """Return the newest checkpoint that these phases would have led to. A branch takes its origin as it is."""
    origin, root = newest.record["settings"]["branched_from"], newest.folder.parent
    steps = range(origin[1] + 1 if origin else 1, newest.step + 1)
    if not (found := _find_first_difference(newest.record["phases"], outlines, steps)):
        return newest
    step, change = found
    problem = f"From step {step:,} on, the config differs from what {root} was trained with ({change})"
    if shared := find_newest(root, until=step - 1):
        log.warning(f"{problem}. The run goes back to step {shared.step:,}, and later checkpoints are set aside.")
        return shared
    raise UserError(
        f"{problem}, and it has no earlier checkpoint. Choose another --checkpoint to start anew, and add "
        f"--branch-from {newest.folder} to keep those steps as they are."
    )


def _find_first_difference(old: list[Outline], new: list[Outline], steps: range) -> tuple[int, str] | None:
    """Return the first of the steps that the two would train differently, and how."""
    first = steps.start
    while first < steps.stop:
        before, now = (next((each for each in side if first <= each["last_step"]), None) for side in (old, new))
        if not (before and now):
            return first, "it has no such step"
        # diff_settings alone would tell rope_theta = 8e6 from 8_000_000.
        changes = [] if before["settings"] == now["settings"] else diff_settings(before["settings"], now["settings"])
        if changes := changes + ["other data"] * (before["data"] != now["data"]):
            return first, "; ".join(changes[:5])
        common = range(first, min(before["last_step"], now["last_step"], steps[-1]) + 1)
        if before["schedule"] != now["schedule"]:
            old_rate, new_rate = read_learning_rates(before), read_learning_rates(now)
            if step := next((step for step in common if not math.isclose(old_rate(step), new_rate(step))), None):
                changes = diff_settings(before["schedule"]["keys"], now["schedule"]["keys"])
                return step, "; ".join(changes) or _OTHER_LENGTH
        first = common.stop
    return None
