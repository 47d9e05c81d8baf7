"""An experiment's [mixture] as runs: proxies on sampled weights, and the fitted weights beside two usual choices.

Each run has a step of tools/mixture.py, whose file its trainer reads. So all steps are known before the fit is.
"""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llm_foundry.distributed.run_config import resolve_config
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.utils.config import build, check_keys
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.tools.experiments.definition import SEED, Experiment
from llm_foundry.tools.experiments.grid import GridRun, strip_hash
from llm_foundry.tools.experiments.sharing import SharedSteps
from llm_foundry.tools.mixtures.law import count_min_proxies
from llm_foundry.tools.pipeline.recipe import Recipe, RecipeVariables, fill_steps
from llm_foundry.tools.pipeline.workers import count_step_gpus

FITTED, EQUAL, PROPORTIONAL, WEIGHTS = "fitted", "equal", "proportional", "weights"
PROXY_SEED, MAX_PROXIES, MAX_SOURCES = 1000, 500, 100
_KEYS = ("recipe", "preset", "seeds", "variables", "mixture")
_SOURCE_STEPS = {"held-out": "held-out", "clean": "clean", "tokens/text": "tokens", "packed/text": "packed"}
"""The ablation recipe's steps that each source has for itself, and the folders of their copies."""
_SOURCE_VARIABLES = ("input", "text_key", "split_text", "rehydrate", "repeats", "held_out_min", "tasks")
_PROXY_VARIABLES = ("config", "steps", "set", "nodes", "gpus")


@dataclass(frozen=True)
class MixtureSettings:
    """The keys of [mixture]."""

    sources: dict[str, Any]
    tokens: int | float | str
    """Of the real run."""
    max_epochs: float = 4.0
    proxies: int | None = None
    proxy_max_epochs: float = 4.0
    """Apart from `max_epochs`, so that another real run needs no other proxies."""
    proxy: dict[str, Any] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)

    @property
    def proxy_names(self) -> list[str]:
        count = 3 * (len(self.sources) + 1) if self.proxies is None else self.proxies
        return [f"proxy-{number:02}" for number in range(1, count + 1)]

    def check(self, where: str) -> None:
        if not 2 <= len(self.sources) <= MAX_SOURCES:
            raise UserError(f'{where} needs 2 to {MAX_SOURCES} sources. Write NAME = "PATH" under [mixture.sources].')
        for name in self.sources:
            if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", str(name), re.ASCII) or name in ("text", "validation"):
                rule = "up to 40 ASCII letters, digits, _ and -, and not 'text' or 'validation'"
                raise UserError(f"{where}: a source cannot be named '{name}'. Its name is a folder's: {rule}.")
            check_keys(own := self.get_variables(name), _SOURCE_VARIABLES, f"{where} source {name}")
            if not own.get("input"):
                raise UserError(f"{where}: the source {name} needs an 'input'.")
        fewest = count_min_proxies(len(self.sources))
        if self.proxies is not None and not fewest <= self.proxies <= MAX_PROXIES:
            raise UserError(f"{where}: {len(self.sources)} sources need {fewest} to {MAX_PROXIES} proxies.")
        check_keys(self.proxy, _PROXY_VARIABLES, f"{where} proxy, which shares the data of the other runs")
        for name, value in (
            {"max_epochs": self.max_epochs, "proxy_max_epochs": self.proxy_max_epochs} | self.targets
        ).items():
            if value <= 0:
                raise UserError(f"{where}: '{name}' must be above 0.")

    def get_variables(self, source: str) -> dict[str, Any]:
        return own if isinstance(own := self.sources[source], dict) else {"input": own}


@dataclass(frozen=True)
class MixtureExperiment(Experiment):
    """An experiment whose variants are ways to weigh its sources."""

    mixture: MixtureSettings
    weighing: dict[str, dict[str, Any]]
    """Each variant's flags of tools/mixture.py."""

    def list_runs(self) -> list[tuple[str | None, int, str]]:
        """The fitted runs come last, since they read the proxies."""
        seeds, proxies = self.settings.seeds, [(None, PROXY_SEED, name) for name in self.mixture.proxy_names]
        usual = [(None, seed, name) for seed in seeds for name in (EQUAL, PROPORTIONAL)]
        return [*usual, *proxies, *((None, seed, FITTED) for seed in seeds)]

    def make_recipe(self, size: str | None, seed: int, variant: str) -> Recipe:
        own = {} if variant in self.settings.variants else dict(self.mixture.proxy)
        for source in self.mixture.sources:
            own |= {f"{key}.{source}": value for key, value in self.mixture.get_variables(source).items()}
        recipe = Experiment(self.path, replace(self.settings, variants={variant: own}), self.recipe)
        return _weigh_sources(recipe.make_recipe(size, seed, variant), self.mixture, self.weighing[variant])


def make_mixture_steps(read: Experiment, root: Path) -> SharedSteps:
    """Return the steps of an experiment that has [mixture]."""
    mixture = build(MixtureSettings, read.settings.mixture, where := f"{read.path} [mixture]")
    mixture.check(where)
    _check_experiment(read)
    tokens = int(mixture.tokens) if isinstance(mixture.tokens, float) else mixture.tokens
    real, proxies = {"tokens": tokens, "max_epochs": mixture.max_epochs}, mixture.proxy_names
    folders = [str(root / "runs" / name / f"seed-{PROXY_SEED}").replace("${", "$${") for name in proxies]
    fit = {"models": [f"{each}/trained" for each in folders], "scores": [f"{each}/scores" for each in folders]}
    fit["targets"] = [f"{name}={share}" for name, share in mixture.targets.items()]
    weighing: dict[str, dict[str, Any]] = {name: real | {"method": name} for name in (EQUAL, PROPORTIONAL)}
    weighing[FITTED] = real | fit | {"method": "fit"}
    settings = replace(read.settings, variants={name: {} for name in (FITTED, EQUAL, PROPORTIONAL)})
    experiment = MixtureExperiment(read.path, settings, read.recipe, mixture, weighing | {proxies[0]: weighing[EQUAL]})
    try:
        small: dict[str, Any] = {"tokens": _count_tokens(experiment.make_recipe(None, PROXY_SEED, proxies[0]), root)}
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    small |= {"max_epochs": mixture.proxy_max_epochs, "method": "random"}
    weighing |= {name: small | {SEED: number} for number, name in enumerate(proxies, 1)}
    shared = SharedSteps.of(replace(experiment, weighing=weighing), root)
    _order_steps(shared, proxies)
    return shared


def find_weights_step(run: GridRun) -> str:
    return next(name for name in run.steps if strip_hash(name) == WEIGHTS)


def _check_experiment(read: Experiment) -> None:
    settings, path = read.settings, read.path
    if given := sorted(key for key, value in vars(settings).items() if value and key not in _KEYS):
        raise UserError(f"{path}: [mixture] makes its own runs and comparisons. Move '{given[0]}' to another file.")
    if "input" in settings.variables:
        raise UserError(f"{path}: with [mixture], the text goes under [mixture.sources], and not into 'input'.")
    if PROXY_SEED in settings.seeds:
        raise UserError(f"{path}: {PROXY_SEED} is the proxies' seed, and a confirmation needs fresh ones.")
    if missing := [name for name in (*_SOURCE_STEPS, "trained", "scores") if name not in read.recipe.tables]:
        raise UserError(f"{path}: [mixture] needs the recipe 'ablation' or a copy, and this has no step {missing[0]}.")


def _weigh_sources(recipe: Recipe, mixture: MixtureSettings, flags: dict[str, Any]) -> Recipe:
    """Copy the steps that prepare text for each source. Other steps that name one get all of its copies."""
    tables, variables = {}, dict(recipe.variables)
    for name, table in recipe.tables.items():
        if name in _SOURCE_STEPS:
            for source in mixture.sources:
                own = {step: f"{folder}/{source}" for step, folder in _SOURCE_STEPS.items()}
                tables[own[name]] = _rename(table, own | {it: f"{it}.{source}" for it in mixture.get_variables(source)})
            variables[name] = [f"${{{_SOURCE_STEPS[name]}/{source}}}" for source in mixture.sources]
            continue
        if name == "trained":
            tables[WEIGHTS] = {"script": "tools/mixture.py", "flags": {"input": "${packed/text}"} | flags}
            table = _with_flags(table, datasets=[], sources=f"${{{WEIGHTS}}}/sources.toml")
        tables[name] = table
    if flags["method"] == "fit":  # it changes when a proxy that had failed is finished
        tables |= {name: _with_flags(tables[name], overwrite=True) for name in (WEIGHTS, "trained", "scores")}
    return replace(recipe, variables=variables, tables=tables)


def _with_flags(step: dict[str, Any], **flags: Any) -> dict[str, Any]:
    return step | {"flags": step.get("flags", {}) | flags}


def _rename(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _rename(each, names) for key, each in value.items()}
    if isinstance(value, list):
        return [_rename(each, names) for each in value]
    if isinstance(value, str):
        return re.sub(r"(?<=[{|])[\w/-]+(?=[|}])", lambda match: names.get(match[0], match[0]), value)
    return value


def _count_tokens(recipe: Recipe, root: Path) -> int:
    """Return the tokens that a run trains on."""
    names = RecipeVariables(recipe, root, {})
    step = next(step for step in fill_steps(recipe, names) if step.name == "trained")
    config = resolve_config(step.script.parser().parse(step.argv))
    if config.phases:
        raise UserError("a mixture's runs keep their weights throughout. Take a config without [[phases]].")
    if not (training := config.training).max_steps:
        raise UserError("all proxies must be equally long. Set 'steps' under [mixture.proxy] or [variables].")
    groups = max((step.request.nodes or 1) * max(count_step_gpus(step), 1) // config.parallel.context, 1)
    rows = training.micro_batch_rows * (training.gradient_accumulation_steps or 1) * groups
    return training.max_steps * (training.global_batch_tokens or rows * int(names.fill("${seq_len}")))


def _order_steps(shared: SharedSteps, proxies: list[str]) -> None:
    """Let the fit go on without a proxy that has failed, and start none until the real run's cap is known to hold."""
    runs = [replace(run, is_proxy=run.variant in proxies) for run in shared.runs]
    check = find_weights_step(runs[0])
    of_proxies = {name for run in runs if run.is_proxy for name in run.steps} - set(runs[0].steps)
    runs = [
        run if run.is_proxy else replace(run, steps=[it for it in run.steps if it not in of_proxies]) for run in runs
    ]
    for run in runs:
        step = shared.steps[find_weights_step(run)]
        if run.variant == FITTED:
            shared.steps[step.name] = replace(step, after_any=True)
        elif step.name != check and step.output and not find_manifest(step.output):
            shared.steps[step.name] = replace(step, after=step.after | {check})
    shared.runs = sorted(runs, key=lambda run: (not run.is_proxy, run.variant != FITTED))
