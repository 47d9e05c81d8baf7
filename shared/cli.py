"""The command line of every script: `Parser`, which adds `--config`, and the `@script` decorator.

Nothing heavy is imported here, so that `--help` answers at once on a login node.

A config's keys are flag names, as `seq_len` or `seq-len`, and an unknown key is an error. In YAML, `no`, `007` and
`2024_01_15` stay text, but `1.10` is a number.
"""

import argparse
import errno
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from llm_foundry.shared import flags
from llm_foundry.shared.scheduler.dependents import transfer_dependents
from llm_foundry.shared.scheduler.job_files import JobCommand, JobTemplate
from llm_foundry.shared.scheduler.offline import is_offline_node, refuse_network_use
from llm_foundry.shared.scheduler.resources import ResourceRequest
from llm_foundry.shared.scheduler.submit import build_job_options, load_slurm_profile, make_job_name, submit_and_wait
from llm_foundry.shared.stages.dry_run import DryRunExit, DryRunResult
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.utils.config import check_keys, convert, read_config
from llm_foundry.shared.utils.errors import FoundryError, UserError, find_disk_full, suggest
from llm_foundry.shared.utils.install import ROOT, install_command
from llm_foundry.shared.utils.logs import log, log_to_console, redact

T = TypeVar("T")


class _Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        silent = action.default in (None, False, [], argparse.SUPPRESS)
        return (action.help or "") + ("" if silent else " (default: %(default)s)")


class _Extend(argparse.Action):
    """Makes `--input a --input b` mean both, where argparse would keep the last in silence."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        before = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if before is self.default else [*before, *values])


class Args(argparse.Namespace):
    """A script's parsed flags, and the options objects that library code takes."""

    def options(self, kind: type[T]) -> T:
        return flags.options(kind, self)

    @property
    def input_options(self) -> flags.InputOptions:
        return self.options(flags.InputOptions)

    @property
    def output_options(self) -> flags.OutputOptions:
        return self.options(flags.OutputOptions)

    @property
    def task_options(self) -> flags.TaskOptions:
        return self.options(flags.TaskOptions)


class Parser(argparse.ArgumentParser):
    """An argument parser whose flags can also be keys of a `--config` file.

    `sections` names the tables of that file which the script reads itself, from `args.sections`.
    """

    def __init__(self, file: str, description: str | None, sections: Sequence[str] = ()) -> None:
        name = Path(file).resolve().relative_to(ROOT).as_posix()
        super().__init__(prog=name, description=description, formatter_class=_Help, allow_abbrev=False)
        self.sections = sections
        self.check_config: Callable[[dict[str, Any], Path], None] | None = None  # runs before the keys are read
        tables = "".join(f"[{section}], " for section in sections)
        what = f"TOML or YAML with {tables}flags as keys; flags win"
        self.add_argument("--config", type=Path, metavar="FILE", help=what)

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        if settings.get("nargs") == "+":
            settings.setdefault("action", _Extend)
        return super().add_argument(*names, **settings)

    def action(self, flag: str) -> argparse.Action | None:
        return self._option_string_actions.get(flag)

    def flag_names(self) -> list[str]:
        return [flag.removeprefix("--") for flag in self._option_string_actions if flag.startswith("--")]

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")

    def parse(self, argv: Sequence[str] | None) -> Args:
        """Parse a command line, with the values of its --config file as defaults."""
        argv = [str(word) for word in (sys.argv[1:] if argv is None else argv)]
        if "--help" in argv or "-h" in argv:
            self.parse_args(["--help"])
        required = [action for action in self._actions if action.required and action.option_strings]
        for action in required:
            action.required = False  # the config file may hold it
        args, unknown = self.parse_known_args(argv, Args())
        if unknown:
            hint = suggest(unknown[0].split("=")[0], self._option_string_actions)
            raise UserError(f"Unknown argument '{unknown[0]}'. {hint}")
        values = read_config(args.config) if args.config else {}
        if args.config and self.check_config:
            self.check_config(values, args.config)
        sections = {name: values.pop(name) for name in self.sections if name in values}
        if values:
            self.set_defaults(**self._as_flags(values, str(args.config)))
            args = self.parse_args(argv, Args())
        if missing := [action.option_strings[0] for action in required if getattr(args, action.dest) is None]:
            self.error(f"Required: {', '.join(missing)}")
        args.sections = sections
        args.script, args.argv = self.prog, argv
        args.command = shlex.join([self.prog, *map(redact, argv)])
        return args

    def _as_flags(self, values: dict[str, Any], where: str) -> dict[str, Any]:
        actions = {action.dest: action for action in reversed(self._actions) if action.dest not in ("help", "config")}
        values = {str(key).replace("-", "_"): value for key, value in values.items()}
        check_keys(values, [*actions, *self.sections], where)
        given = {key: value for key, value in values.items() if value is not None}
        return {key: _flag_value(actions[key], value, f"{where}: {key}") for key, value in given.items()}


def _flag_value(action: argparse.Action, value: Any, where: str) -> Any:
    """Check a config file's value as argparse checks the same flag on the command line."""
    if action.nargs == 0:
        return convert(value, bool, where)

    def one(item: Any) -> Any:
        if isinstance(item, bool | list | dict):
            raise UserError(f"{where} must be one number or text, not {item!r}.")
        try:
            parsed = action.type(str(item)) if callable(action.type) else str(item)
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise UserError(f"{where}: {error}.") from None
        if isinstance(item, float) and isinstance(parsed, Path):  # 1.10 has become 1.1
            raise UserError(f"{where} is a path, and was read as the number {item}. Put it in quotes.")
        if action.choices and parsed not in action.choices:
            raise UserError(f"{where} cannot be {item!r}. {suggest(str(item), action.choices)}")
        return parsed

    if action.nargs in ("+", "*"):
        return [one(item) for item in (value if isinstance(value, list) else [value])] or None
    return one(value)


@dataclass(frozen=True)
class Entrypoint:
    """A script's `main` as `@script` returns it. Call it with a command line's arguments."""

    main: Callable[[Any], None]
    build_parser: Callable[[], Parser] | None
    extra: str | None
    check: Callable[[Args], object] | None
    own_download: bool
    prepare: Callable[[Args], list[str]] | None

    def __call__(self, argv: list[str] | None = None) -> None:
        log_to_console()
        with _exit_on_error(self.extra), _explain_resource_errors():
            if result := self.run(argv):
                print(result.to_json())

    def run(self, argv: list[str] | None) -> DryRunResult | None:
        """Run the command and let its errors through. Returns what a stage's --dry-run found."""
        try:
            if self.build_parser is None:
                self.main(argv)
                return None
            self.prepare_environment(args := self.build_parser().parse(argv))
            if getattr(args, "download_only", False):
                (self.main if self.own_download else _download)(args)
                return None
            _check_network(args)
            if not _submit_if_asked(args):
                self.main(args)
        except DryRunExit as dry_run:
            return dry_run.result
        return None

    def prepare_environment(self, args: Args) -> None:
        if self.prepare:
            with suppress(ModuleNotFoundError):  # `main` reports it, unless it runs in a job's own environment
                args.task_extras = self.prepare(args)


def script(
    build_parser: Callable[[], Parser] | None = None,
    *,
    extra: str | None,
    check: Callable[[Args], object] | None = None,
    own_download: bool = False,
    prepare: Callable[[Args], list[str]] | None = None,
) -> Callable[[Callable[[Any], None]], Entrypoint]:
    """Decorate a script's `main`, which gets the parsed `Args`, or the raw argv if there is no `build_parser`.

    It sets up logging, handles --download-only, --dry-run and a one-task stage's --executor slurm, and turns foreseen
    failures into one message. `extra` is the pip extra to suggest when an import fails. Recipes and tools/submit.py
    call `check` to refuse bad settings before a job is queued. With `own_download`, `main` handles --download-only.

    `prepare` checks for the packages that the flags call for, such as a language's word splitter, fetches their models
    and returns their extras. It reads no input, and runs before `main` and before a job is queued.
    """
    return lambda main: Entrypoint(main, build_parser, extra, check, own_download, prepare)


def _download(args: Args) -> None:
    from llm_foundry.shared.inputs.discovery import discover_inputs
    from llm_foundry.shared.models.files import download_models
    from llm_foundry.shared.models.names import parse_hub_name
    from llm_foundry.shared.models.tokenizer import load_tokenizer

    given = {name: value for name, value in vars(args).items() if value}
    if "input" in given:
        discover_inputs(args.input_options)
    download_models(given[name] for name in ("model", "donor", "baseline") if name in given)
    for name in filter(parse_hub_name, [given["tokenizer"]] if "tokenizer" in given else given.get("tokenizers", [])):
        load_tokenizer(name)


def _check_network(args: Args) -> None:
    """Refuse a command that needs the internet, if it is to work on offline nodes."""
    if getattr(args, "executor", None) == "slurm":
        is_offline = load_slurm_profile(args.cluster)["offline"] == "yes"
    else:  # a recipe in one job also passes the steps that a login node has finished
        output = getattr(args, "output", None)
        is_offline = is_offline_node() and not (isinstance(output, Path) and find_manifest(output))
    if is_offline:
        refuse_network_use(args)


def _submit_if_asked(args: Args) -> bool:
    """Handle --executor for a stage that is one task. Returns whether a Slurm job took the work."""
    if not getattr(args, "one_task", False) or args.executor == "local" or args.dry_run:
        return False
    if args.executor != "slurm":
        log.info(f"This stage is one task, so it runs here and not on {args.executor}.")
        return False
    site, name = load_slurm_profile(args.cluster), make_job_name(Path(args.script).stem)
    options = build_job_options(site, JobTemplate.of(args.script), args.options(ResourceRequest), name)
    job = submit_and_wait(site, options, JobCommand(args.script, [*args.argv, "--executor", "local"]), args.wait)
    if not args.wait:
        transfer_dependents(job)
    return True


@contextmanager
def _exit_on_error(extra: str | None) -> Iterator[None]:
    try:
        yield
    except FoundryError as error:
        _exit(str(error), error.exit_code)
    except ModuleNotFoundError as error:
        if extra is None or (error.name or "llm_foundry").startswith("llm_foundry"):
            raise
        # Some scripts need torch only for one of their flags.
        extras = f"{extra},distributed" if error.name == "torch" and "distributed" not in extra else extra
        _exit(f"The package '{error.name}' is missing. Install it with: {install_command(extras)}", 2)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except OSError as error:
        wrong_path = error.errno in (errno.ENOENT, errno.EACCES, errno.ENOTDIR, errno.EROFS)
        _exit(str(error), 2 if wrong_path else 1)
    except KeyboardInterrupt:
        _exit("Interrupted. The same command continues the work.", 130)


@contextmanager
def _explain_resource_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise FoundryError("Out of memory. Give the job more, or fewer --workers, and run it again.") from None
    except Exception as error:
        if reason := find_disk_full(error):
            place = f": {error.filename}" if isinstance(error, OSError) and error.filename else ""
            raise FoundryError(f"{reason}{place}. Make room, then run the same command again to continue.") from None
        raise


def _exit(message: str, code: int) -> NoReturn:
    print(f"error: {redact(message)}", file=sys.stderr)
    log.debug(f"error: {message}")  # for the log file of a recipe's step
    raise SystemExit(code)
