"""The table of --dry-run: each run, the steps that it still needs, and the GPU hours of its pretraining."""

from dataclasses import replace
from typing import Any

from llm_foundry.distributed.run_config import resolve_config
from llm_foundry.shared.cli import Args
from llm_foundry.shared.models.checkpoints import parse_step
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.formatting import format_table
from llm_foundry.tools.experiments.grid import GridRun, strip_hash
from llm_foundry.tools.pipeline.recipe import RecipeStep, select_steps
from llm_foundry.tools.pipeline.workers import count_step_gpus

_PRETRAINER, _USUAL_CARD, _NETWORK_GBITS = "distributed/train.py", "A100", 200
# An estimate takes seconds, so runs that differ only in seed and length share one, which is for this many steps.
_STEPS = 10**6
_ESTIMATES: dict[str, dict[str, Any]] = {}


def format_costs(runs: list[GridRun], steps: list[RecipeStep], pending: list[RecipeStep], cluster: str | None) -> str:
    """A step that several runs share is counted with the first of them."""
    left, rows, total, card = {step.name: step for step in pending}, [], 0.0, ""
    left_out: dict[str, None] = {}
    for run in runs:
        own, hours = [left.pop(name) for name in run.steps if name in left], 0.0
        for step in filter(count_step_gpus, own):
            if step.script.name != _PRETRAINER:
                left_out[strip_hash(step.name)] = None
                continue
            try:
                more, card = estimate_gpu_hours(step, steps, cluster)
                hours += more
            except UserError as error:
                left_out[f"{strip_hash(step.name)} of {run.row} ({str(error).rstrip('.')})"] = None
        total += hours
        rows.append([run.row, run.seed, hours, ", ".join(strip_hash(step.name) for step in own) or "nothing"])
    lines = [format_table([["run", "seed", "GPU hours", "to do"], *rows]), ""]
    lines.append(f"{len(runs)} runs, with {len(pending)} of {len(steps)} steps to do.")
    lines += [f"Their pretraining takes about {total:,.2f} GPU hours on {card}, by plan.py's estimate."] * bool(card)
    return "\n".join(lines + [f"These steps' GPU hours are not estimated: {', '.join(left_out)}."] * bool(left_out))


def estimate_gpu_hours(step: RecipeStep, steps: list[RecipeStep], cluster: str | None) -> tuple[float, str]:
    """Return a pretraining step's hours, and their card. Its data need not exist: the steps before it describe that."""
    from llm_foundry.distributed.planner.hardware import find_hardware
    from llm_foundry.distributed.planner.report import PlannerOptions, make_report

    try:
        hardware = find_hardware(cluster, step.request.partition, None, None, None, _NETWORK_GBITS)
    except UserError:  # the profile names no card
        hardware = find_hardware(cluster, None, _USUAL_CARD, None, None, _NETWORK_GBITS)
    config = resolve_config(step.script.parser().parse(step.argv))
    if config.phases:
        raise UserError("it has phases; give each to plan.py --phase")
    before = [each.script.parser().parse(each.argv) for each in select_steps(steps, [step.name])[:-1]]
    training, nodes, gpus = config.training, step.request.nodes or 1, count_step_gpus(step)
    if not training.max_steps or not (seq_len := _find_flag(before, "seq_len")):
        raise UserError("its length depends on its data")
    groups = max(nodes * gpus // config.parallel.context, 1)
    rows = training.micro_batch_rows * (training.gradient_accumulation_steps or 1) * groups
    model, tokenizer = dict(config.model), config.tokenizer
    if tokenizer in {str(each.output) for each in steps}:
        model.setdefault("vocab_size", _find_flag(before, "vocab_size") or 32_000)
        tokenizer = None
    own_steps = training.max_steps - ((config.branch_from and parse_step(config.branch_from.name)) or 0)
    options = PlannerOptions(_STEPS * (training.global_batch_tokens or rows * seq_len), seq_len, tokenizer, nodes)
    alike = replace(training, seed=0, max_steps=_STEPS, lr_scheduler_type="constant")
    request = model, alike, config.parallel, replace(hardware, per_node=gpus), options
    if (key := repr(request)) not in _ESTIMATES:
        _ESTIMATES[key] = make_report(*request)["estimates"]["as_configured"]
    if problem := _ESTIMATES[key].get("problem"):
        raise UserError(problem)
    return float(max(_ESTIMATES[key]["gpu_hours"])) * own_steps / _STEPS, hardware.card.name


def _find_flag(commands: list[Args], name: str) -> Any:
    return next((value for args in reversed(commands) if (value := getattr(args, name, None))), None)
