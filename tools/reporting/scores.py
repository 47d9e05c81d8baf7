"""Benchmark scores and the gym's pass rates, each with the stage whose model it is of, and judges' win rates."""

from dataclasses import dataclass, field

from llm_foundry.alignment.gym.grading.report import read_report
from llm_foundry.evals.judging.summary import list_figures, list_warnings, read_summary
from llm_foundry.evals.reporting.comparison import list_mismatched_settings
from llm_foundry.evals.reporting.leaderboard import Leaderboard, ModelRow, TaskMetric, TaskScore, read_leaderboard
from llm_foundry.evals.reporting.markdown import format_score
from llm_foundry.evals.results.store import ScoreStore
from llm_foundry.shared.utils.formatting import format_list
from llm_foundry.tools.reporting.charts import Chart, make_chart
from llm_foundry.tools.reporting.filter_stats import GRADERS
from llm_foundry.tools.reporting.formatting import Facts, format_percent
from llm_foundry.tools.reporting.lineage import Lineage
from llm_foundry.tools.reporting.stages import StageInfo

JUDGE = "evals/judge.py"


@dataclass(frozen=True)
class ScoreBar:
    """One model's score on one task."""

    label: str
    model: StageInfo | None
    value: float
    error: float
    text: str
    items: int
    remarks: list[str] = field(default_factory=list)


@dataclass
class ScorePanel:
    """One task, with each model's score. Of a run's checkpoints, that is the last one's, and a chart has all."""

    task: str
    metric: str
    scores: list[ScoreBar]
    chance: float | None = None
    higher_is_better: bool = True
    charts: list[Chart] = field(default_factory=list)

    def share(self, value: float) -> float:
        """Return a value's place on its bar, in percent."""
        whole = 1 if self.chance is not None else 1.05 * max(each.value + each.error for each in self.scores)
        return round(100 * min(max(value / whole, 0), 1), 2) if whole > 0 else 0


@dataclass(frozen=True)
class JudgePanel:
    """One comparison of two models' replies."""

    stage: StageInfo
    judge: str
    facts: Facts
    warnings: list[str]


def read_judge_panels(stages: list[StageInfo]) -> list[JudgePanel]:
    found = []
    for stage in (stage for stage in stages if stage.script == JUDGE):
        with stage.note_damage("its summary"):
            summary = read_summary(stage.folder)
            found.append(JudgePanel(stage, summary["judge"], list_figures(summary), list_warnings(summary)))
    return found


def read_score_panels(lineage: Lineage) -> list[ScorePanel]:
    """Each folder of scores has panels of its own, since two may have measured a task differently."""
    found: list[ScorePanel] = []
    for stage in lineage.stages:
        with stage.note_damage("its scores"):
            if stage.script in GRADERS:
                found.append(_gym_panel(stage))
            elif stage.kind == "scores" or (not stage.manifest and ScoreStore(stage.folder).entries()):
                board = read_leaderboard([stage.folder], None)
                found += filter(lambda panel: panel.scores, (_task_panel(task, board, lineage) for task in board.tasks))
                if unlike := list_mismatched_settings(board.tasks, board.models):
                    stage.note(f"Some scores were made under different settings: {format_list(unlike)}.")
                if failed := [f"{label} on {entry.benchmark}" for label, entry in board.failures]:
                    stage.note(f"Scoring failed for {format_list(failed)}.")
    return found


def _task_panel(task: TaskMetric, board: Leaderboard, lineage: Lineage) -> ScorePanel:
    panel = ScorePanel(task.name, task.metric.removesuffix(",none"), [], task.chance, task.higher_is_better)
    keys = [row.cells[task.name].key for row in board.models if task.name in row.cells and not row.is_one_of_many]
    for label, models in board.series.items():
        if scored := [subject for subject in models if task.name in subject.cells]:
            last = scored[-1]
            cell = last.cells[task.name]
            panel.scores.append(_score(last, cell, lineage, has_twin=keys.count(cell.key) > 1))
        if len(scored) > 1:
            scale = 1 if task.chance is None else 100
            values = {subject.step or 0: scale * subject.cells[task.name].value for subject in scored}
            panel.charts.append(make_chart(label, {label: values}))
    places = {stage: place for place, stage in enumerate(lineage.stages)}
    panel.scores.sort(key=lambda score: places[score.model] if score.model else -1)
    return panel


def _score(subject: ModelRow, cell: TaskScore, lineage: Lineage, has_twin: bool) -> ScoreBar:
    model, by_path = lineage.model_of(cell.result["weights"], subject.name)
    label = model.name if model and not subject.is_one_of_many and not has_twin else str(subject)
    remarks = ["at chance"] * cell.is_at_chance() + ["matched by path only"] * by_path
    text = format_score(cell.task, cell.value, cell.stderr) + "%" * (cell.task.chance is not None)
    return ScoreBar(label, model, cell.value, cell.stderr or 0, text, int(cell.summary["items"]), remarks)


def _gym_panel(stage: StageInfo) -> ScorePanel:
    report = read_report(stage.folder)
    model = next((parent for parent in stage.parents if parent.kind == "model" and parent not in stage.partly), None)
    rate = float(report["pass_rate"])
    remarks = ["matched by path only"] * (model in stage.guessed)
    if too_long := stage.counts.get("rejected", {}).get("too_long"):
        remarks.append(f"without {too_long:,} prompt(s) too long for the model")
    label = model.name if model else stage.name
    score = ScoreBar(label, model, rate, 0, format_percent(rate), int(report["count"]), remarks)
    tasks = format_list([source.name for source in stage.sources]) or "gym tasks"
    return ScorePanel(stage.name, f"pass rate on {tasks}", [score], chance=0)
