"""An evaluation's output folder, which grows, and which many jobs may write to at once.

results/KEY.json       one benchmark's scores. KEY is the hash of the weights, the benchmark and the settings.
results/KEY.jsonl.gz   its items
entries/NAME.json      which result a model's name and step now stand for, on one benchmark
failures/NAME.json     why there is none
scores.jsonl           the entries as one flat table

Every file appears by a rename, and no file is edited. So nothing needs a lock, which Lustre often lacks.

A result has the settings as asked and as used, the tasks' versions, and a probe's score for each of its `seeds`. An
item has its task, id, hash, question, target, replies and values, and its choices, a verdict or a text's tokens.
manifest.json is present when the latest command's scores are all there, and logs/ has a file for each process.

A line of scores.jsonl, in version 1:
model, step, tokens    the last two are null if unknown
task, benchmark        a group has lines for itself and for each task
metric, value          the name drops the harness's ",none", but keeps another filter: "exact_match,strict-match"
stderr                 the harness's, from 1,000 resamples where it has no formula, or else from resampling the items
items, shots           the numbers of items and of few-shot examples
language, origin       if known: a code such as por_Latn, and native or translated
result                 the KEY
requests               to the model, for the whole benchmark. docs/evaluation.md lists the counts that go with it.
"""

import gzip
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from llm_foundry.shared.stages.versions import read_versioned
from llm_foundry.shared.utils.files import atomic_write, digest, open_gzip, write_json

FORMAT_VERSION = 1
SCRIPT, SCORES = "evals/run.py", "scores.jsonl"


@dataclass(frozen=True)
class ScoreEntry:
    """The result, or the error, of one named model on one benchmark."""

    model: str
    step: int | None
    tokens: int | None
    run: str | None
    weights: str
    benchmark: str
    key: str
    metric: str | None = None
    chance: float | None = None
    error: str | None = None
    language: str | None = None
    """As FineWeb-2 names it, such as por_Latn."""
    origin: str | None = None
    """Whether the items are `native` or `translated`."""

    @property
    def file_name(self) -> str:
        return f"{digest([self.model, self.step, self.benchmark])}.json"

    @property
    def order(self) -> tuple[str, int, str]:
        return self.model, self.step or 0, self.benchmark

    def get_labels(self, result: dict[str, Any]) -> dict[str, str]:
        """Return its language and origin, where known. The command's language comes before the file's own."""
        labels = {"language": self.language or result.get("language"), "origin": self.origin}
        return {key: value for key, value in labels.items() if value}


class ScoreStore:
    """Reads and writes the files of an evaluation's output folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._results: dict[str, dict[str, Any]] = {}

    def has(self, key: str) -> bool:
        return all((self.root / "results" / f"{key}{ending}").is_file() for ending in (".json", ".jsonl.gz"))

    def result(self, key: str) -> dict[str, Any]:
        if key not in self._results:
            self._results[key] = _read(self.root / "results" / f"{key}.json")
        return self._results[key]

    def items(self, key: str) -> list[dict[str, Any]]:
        with gzip.open(self.root / "results" / f"{key}.jsonl.gz") as file:
            return [json.loads(line) for line in file]

    def save(self, key: str, result: dict[str, Any], items: Iterable[dict[str, Any]]) -> None:
        with atomic_write(self.root / "results" / f"{key}.jsonl.gz") as file, open_gzip(file) as packed:
            packed.writelines(map(_to_line, items))
        write_json(self.root / "results" / f"{key}.json", {"format_version": FORMAT_VERSION} | result)

    def entries(self, kind: str = "entries") -> list[ScoreEntry]:
        found = []
        for path in (self.root / kind).glob("*.json"):
            try:
                found.append(ScoreEntry(**_read(path)))
            except FileNotFoundError:  # another job has just removed it
                continue
        usable = (entry for entry in found if entry.error or self.has(entry.key))
        return sorted(usable, key=lambda entry: entry.order)

    def list_current_files(self) -> list[str]:
        """Name what a report reads, without the results that no entry stands for any more."""
        entries = self.entries()
        results = {f"results/{entry.key}{ending}" for entry in entries for ending in (".json", ".jsonl.gz")}
        return [SCORES, *(f"entries/{entry.file_name}" for entry in entries), *sorted(results)]

    def failures(self) -> list[ScoreEntry]:
        return self.entries("failures")

    def get_failure(self, entry: ScoreEntry) -> str | None:
        try:
            return str(_read(self.root / "failures" / entry.file_name)["error"])
        except FileNotFoundError:
            return None

    def record(self, entry: ScoreEntry) -> None:
        kind = "failures" if entry.error else "entries"
        write_json(self.root / kind / entry.file_name, {"format_version": FORMAT_VERSION} | asdict(entry))
        if not entry.error:
            self.remove(entry, "failures")

    def remove(self, entry: ScoreEntry, kind: str) -> None:
        (self.root / kind / entry.file_name).unlink(missing_ok=True)

    def rows(self) -> Iterator[dict[str, Any]]:
        for entry in self.entries():
            result = self.result(entry.key)
            labels = entry.get_labels(result)
            for name, task in result["tasks"].items():
                counts = result["counts"] if name in result["shown"] else {}
                for metric, score in task["metrics"].items():
                    yield {
                        "model": entry.model,
                        "step": entry.step,
                        "task": name,
                        "metric": metric,
                        "value": score["value"],
                        "stderr": score["stderr"],
                        "tokens": entry.tokens,
                        "items": task["items"],
                        "shots": task["shots"],
                        **counts,
                        "benchmark": entry.benchmark,
                        **labels,
                        "result": entry.key,
                        "format_version": FORMAT_VERSION,
                    }

    def is_published(self) -> bool:
        return (self.root / SCORES).is_file() and (self.root / SCORES).read_bytes() == self._format_rows()

    def publish(self) -> None:
        """Bring scores.jsonl up to date. Whichever job writes last looks again, and so repairs a stale write."""
        while not self.is_published():
            with atomic_write(self.root / SCORES) as file:
                file.write(self._format_rows())

    def _format_rows(self) -> bytes:
        return b"".join(map(_to_line, self.rows()))


def _read(path: Path) -> dict[str, Any]:
    stored = read_versioned(path, FORMAT_VERSION)
    return {key: value for key, value in stored.items() if key != "format_version"}


def _to_line(row: dict[str, Any]) -> bytes:
    text = json.dumps(row, ensure_ascii=False, default=lambda it: it.tolist() if hasattr(it, "tolist") else str(it))
    return text.encode(errors="backslashreplace") + b"\n"
