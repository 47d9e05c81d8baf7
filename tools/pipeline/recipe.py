"""A recipe: steps, each a script with its flags, in which ${name} is a variable or an earlier step's output."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser
from llm_foundry.shared.inputs.weights import SHARED
from llm_foundry.shared.scheduler.resources import ResourceRequest
from llm_foundry.shared.utils.config import check_keys, convert, read_config
from llm_foundry.shared.utils.errors import UserError, suggest
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.shared.utils.logs import log
from llm_foundry.tools.pipeline.scripts import Script

_NAME = re.compile(r"[A-Za-z][\w-]*(/[\w-]+)?", re.ASCII)
_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)\}")
_BUILT_IN = ("output", "root", "here")
_BASELINE = "baseline."
_TABLES = ("variables", "presets", "steps")
_STEP_KEYS = ("script", "flags", "resources", "array", "venv", "env", "after", "only_if", "unless", "only_if_used")
_OFF: tuple[Any, ...] = ("", [], False, "false", "0")
LOGS = "logs"


@dataclass(frozen=True)
class RecipeStep:
    """One step of a recipe, with its variables filled in."""

    name: str
    script: Script
    argv: list[str]
    output: Path | None
    after: frozenset[str] = frozenset()
    request: ResourceRequest = field(default_factory=ResourceRequest)
    array: int | None = None
    """On Slurm, the number of array tasks."""
    variables: dict[str, str] = field(default_factory=dict)
    """For its environment."""
    only_if_used: bool = False
    may_overwrite: bool = False
    """Its script takes --overwrite, and the recipe leaves that to the user."""
    after_any: bool = False
    """It starts when the steps before it have ended, even in failure."""

    def with_overwrite(self) -> "RecipeStep":
        return replace(self, argv=[*self.argv, "--overwrite"]) if self.may_overwrite else self


@dataclass(frozen=True)
class Recipe:
    """A recipe's file, before its variables are filled in."""

    path: Path
    variables: dict[str, Any]
    tables: dict[str, Any]
    """Of its steps."""

    @classmethod
    def read(cls, path: Path, preset: str | None = None) -> "Recipe":
        """The values of `preset` replace the recipe's variables."""
        recipe = read_config(path)
        check_keys(recipe, _TABLES, str(path))
        variables, presets, tables = (_table(recipe, key, str(path)) for key in _TABLES)
        if not tables:
            raise UserError(f"{path} has no steps. Write each as [steps.NAME].")
        if preset is not None:
            if preset not in presets:
                raise UserError(f"{path} has no [presets.{preset}]. {suggest(preset, presets)}".strip())
            check_keys(chosen := _table(presets, preset, str(path)), variables, f"{path} [presets.{preset}]")
            variables = variables | chosen
        return cls(path, variables, tables)


def find_recipe(name: str | Path, folder: Path = Path()) -> Path:
    """Return the recipe that ships under this name, or else the file at this path from `folder`."""
    shipped = {path.stem: path for path in (ROOT / "tools/recipes").glob("*.toml")}
    if not (path := shipped.get(str(name)) or folder / Path(name).expanduser()).is_file():
        hint = suggest(path.stem, sorted(shipped))
        raise UserError(f"The recipe '{name}' is none that ships, and there is no file {path}. {hint}")
    return path


def read_recipe(path: Path, output: Path, given: Mapping[str, Any], preset: str | None = None) -> list[RecipeStep]:
    """Return the steps of one run. `given` replaces the variables of the recipe and its preset."""
    recipe = Recipe.read(path, preset)
    check_keys(given, recipe.variables, f"--set for {path}")
    steps = fill_steps(recipe, names := RecipeVariables(recipe, output, given))
    if unread := sorted(given.keys() - names.read):
        log.warning(f"--set {', '.join(unread)} has no effect: none of the steps that run uses it.")
    return steps


def fill_steps(recipe: Recipe, names: "RecipeVariables") -> list[RecipeStep]:
    """Return the steps in order, checked as far as their scripts can without inputs."""
    steps: list[RecipeStep] = []
    for name, table in recipe.tables.items():
        where = f"{recipe.path} [steps.{name}]"
        if not _NAME.fullmatch(str(name)) or name in (*_BUILT_IN, LOGS, *recipe.variables):
            raise UserError(f"{where}: a step's name is a folder such as clean or packed/train, and is not taken.")
        try:
            if isinstance(table, dict) and _is_dropped(table, names):
                names.dropped.add(name)
                continue
            steps.append(step := _read_step(name, table, names, names.output))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        for other in steps[:-1]:
            ours, theirs = step.output, other.output
            if ours and theirs and (ours.is_relative_to(theirs) or theirs.is_relative_to(ours)):
                raise UserError(f"{where}: its output overlaps that of {other.name}.")
        names.steps[name] = step.output
    return select_steps(steps, (step.name for step in steps if not step.only_if_used))


def select_steps(steps: list[RecipeStep], wanted: Iterable[str]) -> list[RecipeStep]:
    """Return the wanted steps, and those that they need."""
    check_keys(chosen := dict.fromkeys(wanted), (step.name for step in steps), "--until")
    for step in reversed(steps):
        chosen |= dict.fromkeys(step.after if step.name in chosen else ())
    return [step for step in steps if step.name in chosen]


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read --set NAME=VALUE. A name that is given again makes a list."""
    values: dict[str, list[str]] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment}: write it as NAME=VALUE.")
        values.setdefault(name, []).append(value)
    return {name: items[0] if len(items) == 1 else items for name, items in values.items()}


def _table(values: dict[str, Any], key: str, where: str = "") -> dict[str, Any]:
    if not isinstance(table := values.get(key, {}), dict):
        raise UserError(f"{where}{': ' * bool(where)}'{key}' must hold keys with values.")
    return table


class RecipeVariables:
    """Fills in ${name}, and notes which steps were named."""

    def __init__(
        self, recipe: Recipe, output: Path, given: Mapping[str, Any], baseline: "RecipeVariables | None" = None
    ) -> None:
        places = {"output": output, "root": ROOT, "here": recipe.path.absolute().parent}
        self.variables, self.fixed = recipe.variables, {**{name: str(place) for name, place in places.items()}, **given}
        self.output, self.baseline = output, baseline
        self.steps: dict[str, Path | None] = {}
        self.named: set[str] = set()
        self.dropped: set[str] = set()
        self.read: set[str] = set()

    def fill(self, value: Any, within: tuple[str, ...] = ()) -> Any:
        if isinstance(value, list):
            items = [self.fill(item, within) for item in value]
            return [part for item in items for part in (item if isinstance(item, list) else [item])]
        if not isinstance(value, str):
            return value
        if (whole := _REFERENCE.fullmatch(value)) and not whole[1]:
            return self._value(whole[2], within)
        if any(self._value(match[2], within) == [] for match in _REFERENCE.finditer(value) if not match[1]):
            return []

        def text(match: re.Match[str]) -> str:
            if match[1]:
                return match[0][1:]
            if isinstance(found := self._value(match[2], within), list):
                raise UserError(f"{match[0]} is a list, so it cannot be part of '{value}'.")
            return str(found).lower() if isinstance(found, bool) else str(found)

        return _REFERENCE.sub(text, value)

    def _value(self, name: str, within: tuple[str, ...]) -> Any:
        if "|" in name:
            values = (self._value(each, within) for each in name.split("|"))
            return next((value for value in values if value not in ("", [])), [])
        if name.startswith(_BASELINE):  # outside an experiment, a run is its own baseline
            own = name.removeprefix(_BASELINE)
            return self.baseline._value(own, ()) if self.baseline else self._value(own, within)
        self.read.add(name)
        if name in self.fixed:  # what a user typed stays text
            return self.fixed[name]
        if name in within:
            raise UserError(f"the variable '{name}' is made of itself.")
        if name in self.variables:
            return self.fill(self.variables[name], (*within, name))
        if name in self.dropped:
            return []
        if self.steps.get(name) is None:
            known = [*self.fixed, *self.variables, *(step for step, output in self.steps.items() if output)]
            raise UserError(f"${{{name}}} is no variable, nor an earlier step with an output. {suggest(name, known)}")
        self.named.add(name)
        return str(self.steps[name])


def _is_dropped(table: dict[str, Any], names: RecipeVariables) -> bool:
    needed = wanted if isinstance(wanted := table.get("only_if", True), list) else [wanted]
    return any(names.fill(each) in _OFF for each in needed) or names.fill(table.get("unless", False)) not in _OFF


def _read_step(name: str, table: Any, names: RecipeVariables, run: Path) -> RecipeStep:
    if not isinstance(table, dict) or "script" not in table:
        raise UserError("the key 'script' is missing.")
    check_keys(table, _STEP_KEYS, "a script's own settings go under 'flags'")
    script, names.named = Script.find(convert(table["script"], str, "script")), set()
    parser = script.parser()
    values = {str(key).replace("_", "-"): names.fill(value) for key, value in _table(table, "flags").items()}
    for key in ("input", "datasets"):
        values |= _pair_weights(key, _table(table, "flags").get(key), values.get("weights"), names)
    if parser.action("--output"):
        values.setdefault("output", str(run / name))
    if taken := values.keys() & {"executor", "cluster", "wait", "dry-run", "download-only"}:
        raise UserError(f"'{taken.pop()}' is a flag of tools/run.py itself, and not of a step.")
    argv = _to_argv(parser, values)
    try:
        args = script.check(argv)
    except UserError as error:
        raise _name_missing_variable(error, _table(table, "flags"), names) from None

    variables = {key: str(names.fill(value)) for key, value in _table(table, "env").items()}
    if wrong := [key for key in variables if not re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII)]:
        raise UserError(f"'{wrong[0]}' cannot be the name of an environment variable.")
    if venv := names.fill(convert(table.get("venv", ""), str, "venv")):
        variables["LLM_FOUNDRY_VENV"] = str(Path(venv).expanduser().absolute())
    after = table.get("after", [])
    after = convert([after] if isinstance(after, str) else after, list[str], "after")
    after = [other for other in after if other not in names.dropped]
    check_keys(dict.fromkeys(after), names.steps, "after")
    output = Path(args.output).absolute() if isinstance(getattr(args, "output", None), Path) else None
    # An output that is spelt out, as in ${output}/clean or in a config file, is needed all the same.
    spelt = "\0".join([*argv, repr(args.sections), ""])
    needs = {key for key, path in names.steps.items() if path and re.search(rf"{re.escape(str(path))}[/:'\0]", spelt)}
    step = RecipeStep(name, script, argv, output, frozenset({*after, *names.named, *needs}), variables=variables)
    step = replace(step, only_if_used=convert(table.get("only_if_used", False), bool, "only_if_used"))
    if script.takes("--overwrite") and "overwrite" not in values and "--append" not in argv:
        step = replace(step, may_overwrite=True)
    return _with_resources(step, table, names, args)


def _name_missing_variable(error: UserError, written: dict[str, Any], names: RecipeVariables) -> UserError:
    """Say which variable to set if a required flag is empty, since tools/run.py itself has no such flag."""
    if required := re.match(r"Required: --([\w-]+)", str(error)):
        reference = _REFERENCE.fullmatch(str(written.get(required[1].replace("-", "_"))))
        if reference and (name := reference[2].split("|")[-1]) in names.variables:
            return UserError(f"the variable '{name}' is required. Give it as --set {name}=VALUE.")
    return error


def _pair_weights(key: str, inputs: Any, weights: Any, names: RecipeVariables) -> dict[str, list[Any]]:
    """Keep each weight with its input as the recipe writes it, which may be empty or a list."""
    if not (isinstance(inputs, list) and isinstance(weights, list) and len(inputs) == len(weights)):
        return {}
    paired: dict[str, list[Any]] = {key: [], "weights": []}
    for written, weight in zip(inputs, weights, strict=True):
        if specs := [spec for spec in names.fill([written]) if spec != ""]:
            paired[key] += specs
            paired["weights"] += [weight, *[SHARED] * (len(specs) - 1)]
    return paired


def _to_argv(parser: Parser, values: dict[str, Any]) -> list[str]:
    argv: list[str] = []
    for key, value in values.items():
        if (action := parser.action(f"--{key}")) is None:
            raise UserError(f"{parser.prog} has no flag '{key}'. {suggest(key, parser.flag_names())}".strip())
        if isinstance(value, dict):  # set = { training.max_steps = 100 } is too easily written otherwise
            raise UserError(f"the flag '{key}' takes a value or a list, such as [\"training.max_steps=100\"].")
        if value in ("", [], None):
            continue
        if action.nargs == 0:
            if convert(value, bool, key):
                argv.append(f"--{key}")
            elif parser.action(f"--no-{key}"):
                argv.append(f"--no-{key}")
        elif isinstance(value, list):
            argv += [f"--{key}", *map(str, value)]
        else:
            argv += [f"--{key}={value}"] if str(value).startswith("-") else [f"--{key}", str(value)]
    return argv


def _with_resources(step: RecipeStep, table: dict[str, Any], names: RecipeVariables, args: Args) -> RecipeStep:
    parser = Parser(__file__, None)
    parser.prog = "resources"
    flags.add_request_flags(parser, nodes=True, gpus=True)
    parser.add_argument("--array", type=flags.at_least(1))
    values = _table(table, "resources") | {"array": table.get("array")}
    asked = parser.parse(_to_argv(parser, {key: names.fill(value) for key, value in values.items()}))
    lacks_gpus = asked.gpus and not step.script.takes("--gpus")
    if asked.array and (getattr(args, "one_task", True) or asked.nodes or lacks_gpus):
        raise UserError(f"{step.script.name} with these resources cannot be an array. Remove 'array'.")
    return replace(step, request=asked.options(ResourceRequest), array=asked.array)
