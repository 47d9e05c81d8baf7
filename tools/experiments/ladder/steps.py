"""A ladder's steps. Each rung is a size of the grid, and its training is cut into a stable part and a cooldown.

The stable part is a chain of steps, each from one cooldown's start to the next. Rungs of one size have equal commands
for those, so the grid runs them once.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from llm_foundry.distributed.run_config import PretrainingConfig, resolve_config
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.tools.experiments.definition import Experiment
from llm_foundry.tools.experiments.grid import GridRun
from llm_foundry.tools.experiments.ladder.settings import Ladder
from llm_foundry.tools.experiments.sharing import SharedSteps
from llm_foundry.tools.pipeline.recipe import RecipeStep

_PRETRAINER, _PACKER = "distributed/train.py", "data/tokenization/pack.py"


def share_ladder(experiment: Experiment, root: Path) -> SharedSteps:
    ladder = Ladder.read(experiment)
    sizes = {rung.name: experiment.settings.sizes[rung.size] for rung in ladder.rungs}
    by_rung = replace(experiment, settings=replace(experiment.settings, sizes=sizes))
    shared = SharedSteps.of(by_rung, root, _RungEditor(ladder).edit)
    _check_same_measure(shared, [run for run in shared.runs if run.variant == experiment.baseline])
    return replace(shared, ladder=asdict(ladder))


@dataclass(frozen=True)
class _RungEditor:
    ladder: Ladder

    def edit(self, name: str | None, steps: list[RecipeStep], folder: Path) -> list[RecipeStep]:
        """Turn the recipe's steps into those of one rung."""
        rung = next(rung for rung in self.ladder.rungs if rung.name == name)
        if len(places := [at for at, step in enumerate(steps) if step.script.name == _PRETRAINER]) != 1:
            raise UserError(f"a ladder needs a recipe with one step of {_PRETRAINER}, and this has {len(places)}.")
        before, trainer, after = steps[: places[0]], steps[places[0]], steps[places[0] + 1 :]
        _check_trainer(config := _read_config(trainer))
        if rung.subset:
            before, trainer = _take_subset(before, trainer, config, rung.subset)
        lengths = [each.steps for each in self.ladder.rungs if (each.size, each.subset) == (rung.size, rung.subset)]
        starts = [_find_cooldown_start(config.training, length) for length in lengths]
        chain = [starts[lengths.index(rung.steps)]]
        # A part goes on from one that is listed before it, so that one more length at the end changes no step.
        while earlier := [start for start in starts[: starts.index(chain[0])] if start < chain[0]]:
            chain.insert(0, max(earlier))
        return [*before, *_branch(trainer, chain, rung.steps, folder), *after]


def _read_config(trainer: RecipeStep) -> PretrainingConfig:
    return resolve_config(trainer.script.parser().parse(trainer.argv))


def _check_trainer(config: PretrainingConfig) -> None:
    if config.phases:
        raise UserError("a ladder sets its runs' lengths itself. Take a config without [[phases]].")
    if (schedule := config.training.lr_scheduler_type) != "warmup_stable_decay":
        raise UserError(f"a ladder needs training.lr_scheduler_type = 'warmup_stable_decay', not '{schedule}'.")
    if not config.validation:
        advice = 'In the ablation recipe, set validation = "${baseline.held-out}".'
        raise UserError(f"a ladder fits the validation loss. {advice}")
    if config.epochs or any(source.epochs for source in config.sources):
        raise UserError("a source's epochs make the mixture depend on a run's length. In a ladder, give it a weight.")
    if config.branch_from:
        raise UserError("a ladder's trainer cannot have a --branch-from of its own. Remove it.")


def _find_cooldown_start(training: TrainingConfig, length: int) -> int:
    """Return the last step that a run of this length has in common with a longer one."""
    start = length - (training.decay_steps or round(training.decay_ratio * length))
    if not training.warmup_steps < start < length:
        raise UserError(
            f"a run of {length:,} steps has no room for a warmup of {training.warmup_steps:,}, a stable part and a "
            f"cooldown of {length - start:,}. Change the ladder's steps, training.warmup_steps or training.decay_ratio."
        )
    return start


def _branch(trainer: RecipeStep, chain: list[int], length: int, folder: Path) -> list[RecipeStep]:
    """Return a step for each link of the stable part, which ends at a number of `chain`, and then the cooldown."""
    steps, origin = [], list[str]()
    for end in chain:
        home = folder / f"stable-{end}"
        argv = _replace_flags(trainer.argv, {"--output": home / "model", "--checkpoint": home / "checkpoints"})
        argv += ["--separate-runs", "--link-checkpoints", str(home / "latest"), *origin]
        argv += ["--set", "training.lr_scheduler_type=constant", f"training.max_steps={end}"]
        steps.append(replace(trainer, name=home.name, argv=argv, output=home / "model"))
        origin = ["--branch-from", str(home / f"latest/step-{end:08d}")]
    argv = [*trainer.argv, "--separate-runs", *origin, "--set", f"training.max_steps={length}"]
    return [*steps, replace(trainer, argv=argv)]


def _replace_flags(argv: list[str], values: dict[str, Path]) -> list[str]:
    return [str(values.get(flag, word)) for flag, word in zip(["", *argv], argv, strict=False)]


def _take_subset(
    before: list[RecipeStep], trainer: RecipeStep, config: PretrainingConfig, percent: float
) -> tuple[list[RecipeStep], RecipeStep]:
    """Have the rows shuffled, since the first of them would otherwise be no sample of the text."""
    paths = {source.path for source in config.sources}
    packers = [step for step in before if step.script.name == _PACKER and str(step.output) in paths]
    if len(packers) < len(paths) or not paths <= set(trainer.argv):
        raise UserError(f"a ladder's subsets need --datasets that the recipe's own steps of {_PACKER} write.")
    if any({"--rehydrate", "--repeats"} & set(step.argv) for step in packers):
        raise UserError("some of a rehydrated text's rows are no subset of it. Remove the ladder's subsets.")
    before = [replace(step, argv=[*step.argv, "--materialize"]) if step in packers else step for step in before]
    argv = [f"{word}:0-{percent:g}" if word in paths else word for word in trainer.argv]
    return before, replace(trainer, argv=argv)


def _check_same_measure(shared: SharedSteps, runs: list[GridRun]) -> None:
    """Losses per token can be compared only on the same tokens."""
    first: dict[int, tuple[GridRun, tuple[list[str], int | None]]] = {}
    for run in runs:
        config = _read_config(shared.steps[str(run.trained)])
        validation = config.validation, config.training.eval_max_rows
        if (other := first.setdefault(run.seed, (run, validation)))[1] != validation:
            raise UserError(
                f"{shared.experiment.path}: the rungs {other[0].size} and {run.size} validate on different rows. "
                "Give all sizes the same tokenizer, seq_len, validation text and training.eval_max_rows."
            )
