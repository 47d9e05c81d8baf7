"""An experiment's file: a recipe, its seeds, and the variables that make its variants and sizes."""

import re
import unicodedata
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from llm_foundry.shared.utils.config import build, check_keys, read_config
from llm_foundry.shared.utils.errors import UserError, suggest
from llm_foundry.tools.pipeline.recipe import Recipe, find_recipe

SEED, _SET = "seed", "set"
MAX_RUNS, MAX_NAME_BYTES = 2000, 80
_HERE = re.compile(r"(?<!\$)\$\{here\}")


@dataclass(frozen=True)
class ExperimentSettings:
    """The keys of an experiment's file."""

    recipe: str
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    mixture: dict[str, Any] | None = None
    """Its runs take the place of variants."""
    preset: str | None = None
    seeds: list[int] = field(default_factory=lambda: [0])
    baseline: str | None = None
    """Else the first variant."""
    metrics: list[str] = field(default_factory=list)
    """Compared in place of a task's usual one, where it has them."""
    variables: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, dict[str, Any]] = field(default_factory=dict)
    ladder: dict[str, Any] | None = None


@dataclass(frozen=True)
class Experiment:
    """A checked experiment with its recipe."""

    path: Path
    settings: ExperimentSettings
    recipe: Recipe

    @classmethod
    def read(cls, path: Path) -> "Experiment":
        values = read_config(path)
        if "steps" in values and "recipe" not in values:
            raise UserError(f"{path} is a recipe. Run it with tools/run.py, or name it as an experiment's 'recipe'.")
        if "ladder" in values:
            values.setdefault("variants", {"ladder": {}})
        for kind in ("variants", "sizes"):
            _check_names(values.get(kind, {}), kind, path)
            values[kind] = normalize_names(values.get(kind, {}), f"{path} [{kind}]")
        settings = build(ExperimentSettings, values, str(path))
        settings = replace(settings, baseline=settings.baseline and unicodedata.normalize("NFC", settings.baseline))
        experiment = cls(path, settings, Recipe.read(find_recipe(settings.recipe, path.parent), settings.preset))
        experiment._check_grid()
        experiment._check_variables()
        return experiment

    @property
    def baseline(self) -> str:
        return self.settings.baseline or next(iter(self.settings.variants))

    def list_runs(self) -> list[tuple[str | None, int, str]]:
        """Return each size, seed and variant. All variants come before the next seed, and the baseline first."""
        variants = dict.fromkeys([self.baseline, *self.settings.variants])
        sizes: list[str | None] = [*self.settings.sizes] or [None]
        return list(product(sizes, self.settings.seeds, variants))

    def make_recipe(self, size: str | None, seed: int, variant: str) -> Recipe:
        """Return the recipe with one run's variables as its own."""
        tables = self.settings.variables, self.settings.sizes[size] if size else {}, self.settings.variants[variant]
        own = {name: self._fill_here(value) for table in tables for name, value in table.items()}
        if len(overrides := [table[_SET] for table in tables if _SET in table]) > 1:
            own[_SET] = self._fill_here(overrides)  # or a variant would differ in settings that it does not name
        own |= {SEED: seed} if SEED in self.recipe.variables else {}
        return replace(self.recipe, variables=self.recipe.variables | own)

    def _fill_here(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._fill_here, value))
        folder = str(self.path.absolute().parent).replace("${", "$${")
        return _HERE.sub(lambda _: folder, value) if isinstance(value, str) else value

    def _check_grid(self) -> None:
        variants, seeds = self.settings.variants, self.settings.seeds
        if not variants and self.settings.mixture is None:
            raise UserError(f"{self.path} has no variants. Write each as [variants.NAME].")
        if variants and self.baseline not in variants:
            raise UserError(
                f"{self.path}: the baseline '{self.baseline}' is no variant. {suggest(self.baseline, variants)}"
            )
        if not seeds or min(seeds) < 0 or len(set(seeds)) < len(seeds):
            raise UserError(f"{self.path}: seeds must be different numbers of 0 or more, such as [0, 1, 2].")
        if (count := len(variants) * len(seeds) * (len(self.settings.sizes) or 1)) > MAX_RUNS:
            raise UserError(f"{self.path} has {count:,} runs, and the limit is {MAX_RUNS:,}. Split it.")

    def _check_variables(self) -> None:
        variants = {f"[variants.{name}]": table for name, table in self.settings.variants.items()}
        sizes = {f"[sizes.{name}]": table for name, table in self.settings.sizes.items()}
        for name, table in {"[variables]": self.settings.variables, **sizes, **variants}.items():
            if SEED in table:
                raise UserError(f"{self.path} {name}: a run's seed comes from 'seeds', at the top of the file.")
            if nested := [key for key, value in table.items() if isinstance(value, dict)]:
                advice = 'Put a name with a dot in quotes, and a trainer\'s setting into set = ["training.KEY=VALUE"].'
                raise UserError(f"{self.path} {name}: '{nested[0]}' is a table, which no variable is. {advice}")
            check_keys(table, self.recipe.variables, f"{self.path} {name}")
        for size, variant in product(sizes, variants):
            if both := sorted((sizes[size].keys() & variants[variant].keys()) - {_SET}):
                raise UserError(f"{self.path}: {size} and {variant} both set '{both[0]}'. Keep it in one of them.")


def normalize_names(table: dict[Any, Any], where: str) -> dict[str, Any]:
    """Return the table with its names in NFC, since an editor may store one accent in two ways."""
    normalized: dict[str, Any] = {}
    for given, value in table.items():
        if (name := unicodedata.normalize("NFC", str(given))) in normalized:
            raise UserError(f"{where}: '{name}' is there twice, with its accents stored in two ways. Rename one.")
        normalized[name] = value
    return normalized


def _check_names(tables: Any, kind: str, path: Path) -> None:
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise UserError(f"{path}: write each of the {kind} as [{kind}.NAME], with its variables below it.")
    for name in tables:
        if not isinstance(name, str):
            raise UserError(f"{path}: put the name {name} among the {kind} in quotes.")
        if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
            raise UserError(f"{path}: a name among the {kind} must have 1 to {MAX_NAME_BYTES} bytes, not {name!r}.")
