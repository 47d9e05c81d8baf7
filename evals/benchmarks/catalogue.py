"""Resolving --language, and --benchmarks: a suite, a user's file, a task definition, or a task of lm-eval.

A name in --include-path, which may be a data file's without its ending, comes before a suite or task of that name. A
task of a shipped suite keeps its settings there when it is named alone. In a suite, `shots`, `language` and `origin`
may stand at the top or with one benchmark, and only a change to `shots` needs new scoring. A task that sets its own
shots to 0 keeps that. An accuracy's chance defaults to the mean of 1 / choices.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from llm_foundry.evals.benchmarks.definitions import DefinitionIndex, TaskDefinition, index_harness_tasks
from llm_foundry.evals.benchmarks.families import NATIVE, TRANSLATED
from llm_foundry.evals.benchmarks.kinds import MATHS
from llm_foundry.evals.benchmarks.language_suites import identify_task, list_near_languages, read_language, select_tasks
from llm_foundry.shared.stages.manifest import find_manifest, hash_stage
from llm_foundry.shared.utils.config import build, check_keys, read_config
from llm_foundry.shared.utils.errors import UserError, suggest
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.hashes import digest_files, list_files
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.shared.utils.languages import find_language_tag, parse_language_tag
from llm_foundry.shared.utils.lm_eval_compat import is_task_file
from llm_foundry.shared.utils.logs import log

SUITES, TASKS = ROOT / "evals/configs/suites", ROOT / "evals/configs/tasks"
_SUITE_DEFAULTS = ("shots", "language", "origin")
_PROBE = "_probe"
_DATA_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|txt)(\.(gz|zst|bz2|xz))?$", re.IGNORECASE)


@dataclass(frozen=True)
class SuiteEntry:
    """What a suite says of a benchmark."""

    shots: int | None = None
    metric: str | None = None
    """The one that reports show."""
    chance: float | None = None
    language: str | None = None
    origin: str | None = None
    probe: bool = False
    """Whether models are fine-tuned on the file, which then has a name and an identity of its own."""


@dataclass(frozen=True)
class Benchmark:
    """A benchmark's name, the hash of its definition, and where it lies."""

    name: str
    identity: str
    suite_entry: SuiteEntry = SuiteEntry()
    data: Path | None = None
    """A user's file of questions or of text."""
    definition: Path | None = None
    """The YAML file of a single task."""
    folders: tuple[Path, ...] = ()
    """Where a group or a tag has its members, besides the harness's own folder."""
    needs_harness_tasks: bool = True
    language: str | None = None
    """As FineWeb-2 names it, such as por_Latn."""
    origin: str | None = None
    """Whether its items are `native` or `translated`."""

    @property
    def users_file(self) -> Path | None:
        return self.data or (self.definition if self.definition and not self.definition.is_relative_to(TASKS) else None)

    @property
    def is_probe(self) -> bool:
        return self.suite_entry.probe

    def with_entry(self, entry: SuiteEntry) -> "Benchmark":
        """What is known of a task of the harness comes before what a suite says of all its benchmarks."""
        language, origin = self.language or entry.language, self.origin or entry.origin
        listed = replace(self, suite_entry=entry, language=language, origin=origin)
        if not entry.probe:
            return listed
        if not self.data:
            raise UserError(f"'{self.name}' is no file, and a probe needs one of texts and labels.")
        return replace(listed, name=self.name + _PROBE, identity=digest([self.identity, _PROBE]))


class BenchmarkCatalogue:
    """Finds benchmarks among the shipped suites and tasks, and in --include-path."""

    def __init__(self, include: list[Path], encoding: str) -> None:
        for folder in include:
            if not folder.is_dir():
                raise UserError(f"--include-path {folder}: no such folder.")
        self.include, self.encoding = include, encoding
        self.definitions = DefinitionIndex([TASKS, *include])
        self._kinds: dict[str, str | None] = {}

    @cached_property
    def suites(self) -> dict[str, Path]:
        return {path.stem: path for path in sorted(SUITES.glob("*.toml"))}

    @cached_property
    def data_files(self) -> dict[str, Path]:
        found = (path for folder in self.include for path in sorted(folder.iterdir()))
        return {_DATA_ENDING.sub("", path.name): path for path in found if _DATA_ENDING.search(path.name)}

    @cached_property
    def _default_entries(self) -> dict[str, SuiteEntry]:
        return {name: listing for path in self.suites.values() for name, listing in read_suite(path).items()}

    def find(self, word: str) -> list[Benchmark]:
        code, rest = split_language(word)
        if code:
            log.info(f"{rest} counts as {code}.")
            return [replace(benchmark, language=benchmark.language or code) for benchmark in self.find(rest)]
        is_shipped = word in self.suites and word not in {*self.definitions.names(), *self.data_files}
        if is_shipped or word.lower().endswith(".toml"):
            path = self.suites.get(word, Path(word))
            entries = read_suite(path).items()
            return [self._find_one(_resolve_in_suite(path, name)).with_entry(own) for name, own in entries]
        found = self._find_one(word)
        listed = self._default_entries.get(word, SuiteEntry())
        return [found if found.users_file else found.with_entry(listed)]

    def find_probes(self, word: str) -> list[Benchmark]:
        return [each if each.is_probe else each.with_entry(SuiteEntry(probe=True)) for each in self.find(word)]

    def find_for_language(self, word: str, required: bool = True) -> list[Benchmark]:
        """Return the harness's tasks in a language. To have none is a mistake only if they are `required`."""
        tasks = select_tasks(tag := read_language(word))
        near = ", ".join(list_near_languages(tag))
        hint = f" These have tasks of their own: {near}." if near else ""
        if tasks:
            native = sum(task.origin == NATIVE for task in tasks)
            log.info(f"{word} is {tag}: {native} native and {len(tasks) - native} translated benchmark(s).{hint}")
        else:
            message = (
                f"The harness has no tasks in {tag}.{hint} Score held-out text with --benchmarks {tag}=held_out.jsonl, "
                "which gives bits per byte, and files of your own questions in the same way: see docs/benchmarks.md."
            )
            if required:
                raise UserError(message)
            log.warning(message)
        entries = {task.name: SuiteEntry(task.family.shots, task.family.metric, task.family.chance) for task in tasks}
        return [_from_harness(name).with_entry(entry) for name, entry in entries.items()]

    def knows(self, benchmark: Benchmark) -> bool:
        return any((benchmark.data, benchmark.definition, benchmark.folders)) or benchmark.name in index_harness_tasks()

    def check(self, benchmark: Benchmark) -> None:
        """Refuse what cannot run, before any model is loaded."""
        if benchmark.data and benchmark.is_probe:
            from llm_foundry.evals.benchmarks.labelled import read_labelled

            log.info(f"{benchmark.data}: {read_labelled(benchmark.data, self.encoding)}")
            self._kinds[benchmark.identity] = None
        elif benchmark.data:
            from llm_foundry.evals.benchmarks.custom_tasks import read_items
            from llm_foundry.shared.answers.math_verify_process import require_math_verify

            kind, items = read_items(benchmark.data, self.encoding)
            self._kinds[benchmark.identity] = kind
            if kind == MATHS:
                require_math_verify()
            log.info(f"{benchmark.data}: {len(items):,} item(s), scored as {kind}")
        elif not self.knows(benchmark):
            known = [*self.suites, *self.data_files, *self.definitions.names(), *index_harness_tasks()]
            hint = next(iter(self.definitions.unreadable), suggest(benchmark.name, known))
            raise UserError(f"'{benchmark.name}' is no suite, task or file. {hint}".strip())

    def get_kind(self, benchmark: Benchmark) -> str | None:
        """Return the kind of task that a user's file makes, or None for any other benchmark or a bad file."""
        from llm_foundry.evals.benchmarks.custom_tasks import read_items

        if benchmark.data and benchmark.identity not in self._kinds:
            try:
                self._kinds[benchmark.identity] = read_items(benchmark.data, self.encoding)[0]
            except UserError:
                self._kinds[benchmark.identity] = None
        return self._kinds.get(benchmark.identity)

    def _find_one(self, word: str) -> Benchmark:
        path = Path(word).expanduser()
        if is_task_file(word):
            if not (name := (found := TaskDefinition.read(path)).name):
                raise UserError(f"{path} has neither a 'task' nor a 'group'.")
            beside = DefinitionIndex([TASKS, *self.include, path.parent])
            beside.by_name[name] = found
            return _from_definition(name, beside, (TASKS, *self.include, path.parent))
        own = self.definitions.by_name.get(word)
        is_hidden = word in self.data_files and own and own.path.is_relative_to(TASKS)  # a user's file comes first
        if word in self.definitions.names() and not is_hidden:
            return _from_definition(word, self.definitions, (TASKS, *self.include))
        if word in self.data_files or is_data_path(word) or (path.is_dir() and word not in index_harness_tasks()):
            path = self.data_files.get(word, path)
            if not path.exists():
                raise UserError(f"--benchmarks {word}: no such file or folder.")
            manifest = find_manifest(path)
            content = hash_stage(manifest) or manifest["fingerprint"] if manifest else digest_files(list_files(path))
            return Benchmark(_DATA_ENDING.sub("", path.absolute().name), digest([content, self.encoding]), data=path)
        return _from_harness(word)


def split_language(word: str) -> tuple[str | None, str]:
    """Return the full code, if any, and the benchmark of [LANGUAGE=]BENCHMARK. A path that exists has no code."""
    code, equals, rest = word.partition("=")
    if not (equals and rest) or Path(word).exists():
        return None, word
    can_only_be_code = "/" not in code and (Path(rest).is_absolute() or Path(rest).exists())
    tag = parse_language_tag(code) if can_only_be_code else find_language_tag(code)
    return (tag.code, rest) if tag else (None, word)


def is_data_path(word: str) -> bool:
    is_data = not is_task_file(word) and not word.lower().endswith(".toml")
    return is_data and ("/" in word or _DATA_ENDING.search(word) is not None)


def _resolve_in_suite(suite: Path, name: str) -> str:
    """A suite's relative paths start at its own folder."""
    return str(suite.parent.absolute() / name) if is_data_path(name) or is_task_file(name) else name


def _from_harness(name: str) -> Benchmark:
    task = identify_task(name)
    return Benchmark(name, name, language=task.tag.code, origin=task.origin) if task else Benchmark(name, name)


def _from_definition(name: str, definitions: DefinitionIndex, folders: tuple[Path, ...]) -> Benchmark:
    found, identity = definitions.by_name.get(name), definitions.identity(name)
    if found and definitions.is_task(name):
        return Benchmark(name, identity, definition=found.path)
    members = found.config.get("task", []) if found else []
    is_closed = all(isinstance(member, str) and definitions.is_task(member) for member in members)
    return Benchmark(name, identity, folders=folders, needs_harness_tasks=not is_closed)


def read_suite(path: Path) -> dict[str, SuiteEntry]:
    suite: dict[str, Any] = read_config(path)
    check_keys(suite, (*_SUITE_DEFAULTS, "benchmarks"), str(path))
    if not isinstance(tables := suite.get("benchmarks"), dict) or not tables:
        raise UserError(f"{path} lists nothing. Under [benchmarks], write each as NAME = {{}}.")
    listings = {}
    for name, table in tables.items():
        values = {key: suite.get(key) for key in _SUITE_DEFAULTS} | table if isinstance(table, dict) else table
        listing = build(SuiteEntry, values, f"{path}: {name}")
        if not 0 <= (listing.chance or 0) < 1 or (listing.shots or 0) < 0:
            raise UserError(f"{path}: {name} needs a chance from 0 to below 1, and shots of 0 or more.")
        if listing.origin not in (None, NATIVE, TRANSLATED):
            raise UserError(f"{path}: the origin of {name} must be '{NATIVE}' or '{TRANSLATED}'.")
        try:
            language = read_language(listing.language).code if listing.language else None
        except UserError as error:
            raise UserError(f"{path}: {name}: {error}") from None
        listings[name] = replace(listing, language=language)
    return listings


def read_suite_entries(word: str) -> dict[str, SuiteEntry]:
    """Return a suite's listings by the names that its scores have, without a look at its data."""
    path = Path(word) if word.lower().endswith(".toml") else SUITES / f"{word}.toml"
    if not path.is_file():
        raise UserError(f"--suite {word}: no such suite. {suggest(word, (own.stem for own in SUITES.glob('*.toml')))}")

    def name(listed: str) -> str:
        if is_task_file(listed):
            return str(TaskDefinition.read(Path(_resolve_in_suite(path, listed))).name)
        return _DATA_ENDING.sub("", Path(listed).name)

    return {name(listed) + _PROBE * listing.probe: listing for listed, listing in read_suite(path).items()}
