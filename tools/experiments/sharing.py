"""Merges an experiment's runs into one list of steps, in which a step that several runs have appears once.

A step is named by the hash of its command, which holds the names of the steps that it reads. It writes below
steps/NAME, and each run's own folder has links to that. So no run owns a step, and variants can come and go.
"""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llm_foundry.evals.results.store import SCRIPT as EVALUATOR
from llm_foundry.shared.scheduler.job_files import JobTemplate
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.shared.utils.logs import redact
from llm_foundry.tools.experiments.definition import SEED, Experiment
from llm_foundry.tools.experiments.grid import ExperimentGrid, GridRun
from llm_foundry.tools.pipeline.recipe import RecipeStep, RecipeVariables, fill_steps, select_steps

_OWN = "\0"  # stands for a step's folder until its name is known
_UNSAFE = re.compile(r"^[.-]|[^\w.\-\xa1-\U0010ffff]")
_TOKENIZING = ("data/tokenization/encode.py", "data/tokenization/pack.py")
StepEditor = Callable[[str | None, list[RecipeStep], Path], list[RecipeStep]]
"""Changes a run's steps before they are shared, given its size and its folder."""


@dataclass
class SharedSteps:
    """The steps of all runs, and the links that lead to them."""

    experiment: Experiment
    root: Path
    steps: dict[str, RecipeStep] = field(default_factory=dict)
    runs: list[GridRun] = field(default_factory=list)
    links: dict[Path, tuple[str, Path]] = field(default_factory=dict)
    """Maps a path in a run's folder to the step that writes it, and to where that does."""
    ladder: dict[str, Any] | None = None

    @classmethod
    def of(cls, experiment: Experiment, root: Path, edit: StepEditor | None = None) -> "SharedSteps":
        shared, baseline = cls(experiment, root), None
        for size, seed, variant in experiment.list_runs():
            recipe, is_baseline = experiment.make_recipe(size, seed, variant), variant == experiment.baseline
            folder = root.joinpath("runs", *(_quote(name) for name in (variant, size) if name), f"seed-{seed}")
            names = RecipeVariables(recipe, folder, {}, None if is_baseline else baseline)
            baseline = names if is_baseline else baseline
            try:
                steps = fill_steps(recipe, names)
                steps = steps if SEED in recipe.variables else [_with_seed(step, seed) for step in steps]
                steps = edit(size, steps, folder) if edit else steps
                shared.runs.append(shared._add_run(variant, size, seed, steps, folder))
            except UserError as error:
                advice = re.sub(r"Give it as --set \S+", "Set it there, or under [variables].", str(error))
                raise UserError(f"{experiment.path} [variants.{variant}]: {advice}") from None
        return shared

    def make_grid(self) -> ExperimentGrid:
        settings = self.experiment.settings
        variants = {
            name: [redact(f"{key} = {value}") for key, value in table.items()]
            for name, table in settings.variants.items()
        }
        return ExperimentGrid(
            self.experiment.path.stem, self.experiment.baseline, variants, settings.metrics, self.runs, self.ladder
        )

    def write_links(self) -> None:
        for folder, folders, files in os.walk(self.root / "runs"):
            for path in (Path(folder, name) for name in (*folders, *files)):
                if path.is_symlink() and path.resolve().is_relative_to((self.root / "steps").resolve()):
                    path.unlink()
        for link, (_, target) in self.links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(target, link.parent))

    def _add_run(self, variant: str, size: str | None, seed: int, steps: list[RecipeStep], folder: Path) -> GridRun:
        if not steps:
            raise UserError(f"none of the steps of {self.experiment.recipe.path} is left to run.")
        own: dict[str, RecipeStep] = {}
        for step in steps:
            own[step.name] = self._add_step(
                replace(step, after=frozenset(own[name].name for name in step.after)), folder
            )
        needed = select_steps(list(self.steps.values()), (step.name for step in own.values()))
        scoring = [step for step in own.values() if step.script.name == EVALUATOR]
        scored = {step.name: step.script.parser().parse(step.argv).model[-1] for step in scoring}
        trainer = next((step for step in reversed(own.values()) if _is_trainer(step)), None)
        run = GridRun(variant, size, seed, [step.name for step in needed], scored, None)
        return replace(run, trained=trainer.name, validation=_hash_validation_text(trainer, needed)) if trainer else run

    def _add_step(self, step: RecipeStep, folder: Path) -> RecipeStep:
        """Move a run's step to its shared place. A path in the run's folder belongs to the first step that names it."""
        after, claimed = set(step.after), set[Path]()

        def move(match: re.Match[str]) -> str:
            path = Path(match[0])
            for place in (path, *path.parents):
                if place in self.links:
                    writer, target = self.links[place]
                    after.add(writer)
                    return str(target / path.relative_to(place))
            if not path.is_relative_to(folder):
                raise UserError(f"{step.name} reads {path}, which the baseline's run does not make.")
            if path == folder or any(str(link).startswith(f"{path}/") for link in self.links):
                return match[0]  # it reads through this run's links, and so is this run's alone
            claimed.add(path)
            return f"{_OWN}/{path.relative_to(folder)}"

        in_runs = re.compile(rf"{re.escape(str(self.root / 'runs'))}(/[^/]+){{1,2}}?/seed-\d+(/[\w.-]+)*")
        argv = [in_runs.sub(move, word) for word in step.argv]
        variables = {key: in_runs.sub(move, value) for key, value in step.variables.items()}
        output = step.output and in_runs.sub(move, str(step.output))
        identity = [step.script.name, list(self._make_portable(argv)), sorted(after), sorted(variables)]
        identity.append(list(self._make_portable([variables[key] for key in sorted(variables)])))
        name = f"{step.name.replace('/', '-')}-{digest(identity)[:10]}"
        home = self.root / "steps" / name
        outermost = (path for path in claimed if claimed.isdisjoint(path.parents))
        self.links |= {path: (name, home / path.relative_to(folder)) for path in outermost}
        moved = replace(
            step,
            name=name,
            argv=[word.replace(_OWN, str(home)) for word in argv],
            output=Path(output.replace(_OWN, str(home))) if output else None,
            after=frozenset(after),
            variables={key: value.replace(_OWN, str(home)) for key, value in variables.items()},
        )
        if output and name not in self.steps and any(other.output == moved.output for other in self.steps.values()):
            raise UserError(f"{step.name} of several runs would write to {output}. Put it below ${{output}}.")
        return self.steps.setdefault(name, moved)

    def _make_portable(self, words: list[str]) -> Iterator[str]:
        """Yield a command without what changes no result: where its folders lie, and its number of workers."""
        recipe, here = (each.path.absolute().parent for each in (self.experiment.recipe, self.experiment))
        places = {recipe: "recipe", here: "here", ROOT: "root", self.root: "output"}
        for before, word in zip(["", *words], words, strict=False):
            if "--workers" not in (before, word):
                for place in sorted(places, key=lambda place: -len(str(place))):
                    word = word.replace(f"{place}/", f"${{{places[place]}}}/")
                yield word


def _quote(name: str) -> str:
    """Return a folder's name that no flag reads as a glob, a slice or a label."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)


def _is_trainer(step: RecipeStep) -> bool:
    return JobTemplate.of(step.script.name).mode == "ranks" and step.script.takes("--seed")


def _hash_validation_text(trainer: RecipeStep, steps: list[RecipeStep]) -> str:
    specs = getattr(trainer.script.parser().parse(trainer.argv), "validation", None) or []
    for step in reversed(steps):
        if step.script.name in _TOKENIZING and str(step.output) in specs:
            source = step.script.parser().parse(step.argv).input
            specs = [spec for spec in specs if spec != str(step.output)]
            specs += map(str, source if isinstance(source, list) else [source])
    return digest(sorted(specs))


def _with_seed(step: RecipeStep, seed: int) -> RecipeStep:
    is_open = _is_trainer(step) and "--seed" not in step.argv
    return replace(step, argv=[*step.argv, "--seed", str(seed)]) if is_open else step
