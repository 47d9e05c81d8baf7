"""What an experiment's folder records about its runs, and the grid that status.py shows of them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from llm_foundry.shared.stages.versions import read_versioned
from llm_foundry.shared.utils.files import write_json
from llm_foundry.shared.utils.formatting import format_list, format_table, strip_controls
from llm_foundry.tools.pipeline.run_folder import RunFolder
from llm_foundry.tools.pipeline.status import StageStatus, explain_failures

FORMAT_VERSION = 1
RECORD = ".recipe/experiment.json"
_URGENCY = ("failed", "running", "stopped", "unfinished", "queued", "waiting", "finished")


def strip_hash(step: str) -> str:
    """Return a shared step's name as its recipe has it."""
    return step.rpartition("-")[0]


@dataclass(frozen=True)
class GridRun:
    """One variant at one size and seed."""

    variant: str
    size: str | None
    seed: int
    steps: list[str]
    """All that it needs, in order, by their names in the experiment."""
    scored: dict[str, str]
    """Its steps of evals/run.py, each with the last model that it names."""
    trained: str | None
    """Its last trainer."""
    is_proxy: bool = False
    """A mixture is fitted to it, and it gets no verdict."""
    validation: str | None = None
    """A hash of the text that its trainer validates on, whatever the tokenizer."""

    @property
    def row(self) -> str:
        return strip_controls(f"{self.variant} at {self.size}" if self.size else self.variant)

    def __str__(self) -> str:
        return f"{self.row}, seed {self.seed}"

    def describe_state(self, found: dict[str, StageStatus]) -> str:
        """Return the state of the step that matters most, and that step's name in the recipe."""
        step = min((found[name] for name in self.steps), key=lambda step: _URGENCY.index(step.state))
        return step.state if step.state in ("waiting", "finished") else f"{step.state}: {strip_hash(step.name)}"


@dataclass(frozen=True)
class ExperimentGrid:
    """An experiment's runs, as they were last started."""

    name: str
    baseline: str
    variants: dict[str, list[str]]
    """Each one's own variables, as text."""
    metrics: list[str]
    runs: list[GridRun]
    ladder: dict[str, Any] | None = None

    @classmethod
    def read(cls, root: Path) -> "ExperimentGrid | None":
        if not (root / RECORD).is_file() or not (folder := RunFolder.read(root)):
            return None
        stored = read_versioned(root / RECORD, FORMAT_VERSION)
        runs = [GridRun(**run) for run in stored["runs"]]
        if {name for run in runs for name in run.steps} - {step.name for step in folder.steps}:
            return None  # something else has run in the folder since
        return cls(
            stored["name"], stored["baseline"], stored["variants"], stored["metrics"], runs, stored.get("ladder")
        )

    def write(self, root: Path) -> None:
        write_json(root / RECORD, {"format_version": FORMAT_VERSION} | asdict(self))

    def name_runs(self, step: str) -> str:
        """Say which runs need a step."""
        runs = [run for run in self.runs if step in run.steps]
        return str(runs[0]) if len(runs) == 1 else format_list(list(dict.fromkeys(run.row for run in runs)))

    def format_statuses(self, found: list[StageStatus], lines: int = 15) -> str:
        """Return a table of variants by seeds, the steps that are under way or have failed, and their logs."""
        by_name = {step.name: step for step in found}
        head = ["", *dict.fromkeys(f"seed {run.seed}" for run in self.runs)]
        rows = {(run.variant, run.size): [run.row, *[""] * len(head[1:])] for run in self.runs}
        for run in self.runs:
            rows[run.variant, run.size][head.index(f"seed {run.seed}")] = run.describe_state(by_name)
        finished = sum(row[1:].count("finished") for row in rows.values())
        parts = [format_table([head, *rows.values()]), "", f"{finished} of {len(self.runs)} runs are finished."]
        notable = [step for step in found if step.state not in ("finished", "waiting")]
        if table := [[each.name, self.name_runs(each.name), each.state, "; ".join(each.notes)] for each in notable]:
            parts += ["", format_table(table)]
        return "\n".join(parts + explain_failures(found, lines))
