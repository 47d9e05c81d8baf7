"""Which of a recipe's steps have to run, and which earlier outputs that would replace."""

from collections.abc import Collection
from dataclasses import dataclass, field

from llm_foundry.shared.stages.decision import find_stored_job
from llm_foundry.shared.stages.dry_run import Action
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.utils.config import check_keys
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.tools.pipeline.base_models import check_base_model
from llm_foundry.tools.pipeline.recipe import RecipeStep


@dataclass
class RecipePlan:
    """The steps that have to run, and the outputs that they would replace."""

    pending: list[RecipeStep] = field(default_factory=list)
    """The steps that are unfinished or changed, and all that follow from them."""
    changed: dict[str, str] = field(default_factory=dict)
    """The steps whose outputs only --overwrite may replace, with the reason."""

    def refuse_changes(self) -> None:
        if self.changed:
            reasons = "".join(f"\n  {name}: {reason}" for name, reason in self.changed.items())
            raise UserError(
                f"Nothing was run. --overwrite would replace the output of these steps:{reasons}\n"
                "To go on with an output as it is, give --keep STEP."
            )


def plan_steps(
    steps: list[RecipeStep], keep: Collection[str] = (), check_new: bool = True, may_fail: Collection[str] = ()
) -> RecipePlan:
    """Have each script judge its own output, in a dry run. With `check_new`, so do steps that have none.

    A step of `may_fail` that its script refuses is left to fail when its turn has come.
    """
    check_keys(dict.fromkeys(keep), (step.name for step in steps), "--keep")
    plan, pending, remade = RecipePlan(), set[str](), set[str]()
    for step in steps:
        if step.name in keep:
            _check_finished(step)
            continue
        _prepare(step)
        has_output = bool(step.output and (find_stored_job(step.output) or step.output.is_file()))
        if before := sorted(step.after & remade):  # its inputs are not there to be looked at
            action: Action | None = Action.RUN
            if _is_costly(step):
                plan.changed[step.name] = f"it comes after {', '.join(before)}, which would be made again."
        elif has_output or (check_new and not step.after & pending):
            action = _dry_run(step, plan, step.name in may_fail)
        else:
            action = None if step.output and step.output.exists() else Action.RUN
        if action is not Action.NOTHING or step.after & pending:
            check_base_model(step, plan.pending)
            plan.pending.append(step)
            pending.add(step.name)
        if before or (step.output and action not in (Action.NOTHING, None)):
            remade.add(step.name)
    return plan


def _prepare(step: RecipeStep) -> None:
    """Check a step's packages now, since a late step has no inputs yet for a dry run."""
    if "LLM_FOUNDRY_VENV" not in step.variables:
        try:
            step.script.prepare(step.argv)
        except UserError as error:
            raise UserError(f"{step.name}: {error}") from None


def _dry_run(step: RecipeStep, plan: RecipePlan, may_fail: bool) -> Action | None:
    """Return what the step would do. One that is refused, but not with --overwrite, has changed."""
    try:
        return step.script.dry_run(step.argv)
    except UserError as refusal:
        try:
            action = step.script.dry_run(step.with_overwrite().argv)
        except UserError as error:
            if may_fail:
                return Action.RUN
            raise UserError(f"{step.name}: {error}") from None
        plan.changed[step.name] = str(refusal).partition(" Choose another --output")[0]
        return action


def _is_costly(step: RecipeStep) -> bool:
    """Tell whether a step has a finished output that it does not replace by itself, as a report does."""
    if not (step.output and step.may_overwrite):
        return False
    manifest = find_manifest(step.output)
    return step.output.is_file() or (manifest is not None and manifest["kind"] != "report")


def _check_finished(step: RecipeStep) -> None:
    if step.output and not (step.output.is_file() or find_manifest(step.output)):
        raise UserError(f"--keep {step.name}: {step.output} holds no finished output.")
