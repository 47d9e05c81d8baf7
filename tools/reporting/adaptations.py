"""The table of an adaptation's steps that evals/report.py wrote, with the geometry of its bars."""

from dataclasses import dataclass, replace

from llm_foundry.evals.reporting.adaptation import ADAPTATION, BITS, TOKENS, Adaptation, AdaptationColumn
from llm_foundry.tools.reporting.lineage import Lineage
from llm_foundry.tools.reporting.stages import StageInfo


@dataclass(frozen=True)
class ChangeBar:
    """One step's change. Places are percentages of the chart's width."""

    label: str
    text: str
    is_gain: bool
    zero: float
    end: float
    interval: list[float]


@dataclass(frozen=True)
class AdaptationPanel:
    """One comparison of an original with the models that were made from it."""

    stage: StageInfo
    table: Adaptation
    models: list[StageInfo]
    """The stages whose present weights have a row, other than the original's."""
    charts: dict[str, list[ChangeBar]]


def read_adaptation_panels(lineage: Lineage, with_text: bool) -> list[AdaptationPanel]:
    found = []
    for stage in (stage for stage in lineage.stages if ADAPTATION in stage.manifest.get("files", ())):
        with stage.note_damage("its table"):
            table = Adaptation.read(stage.folder)
            models = [model for step in table.steps[1:] for model in lineage.list_models(step.weights)]
            charts = {
                "Tokens saved" if column.unit == TOKENS else column.title: bars
                for column in table.columns
                if column.unit in (TOKENS, BITS) and (bars := _make_bars(table, column))
            }
            found.append(AdaptationPanel(stage, table if with_text else replace(table, replies=[]), models, charts))
    return found


def _make_bars(table: Adaptation, column: AdaptationColumn) -> list[ChangeBar]:
    """Gain and forgetting share a scale, so that their lengths can be compared."""
    alike = [each.key for each in table.columns if each.unit == column.unit]
    figures = [step.figures[key] for step in table.steps for key in alike if key in step.figures]
    ends = [0.0, *(end for figure in figures for end in (figure.change, *(figure.interval or ())))]

    def place(value: float) -> float:
        return round(100 * (value - min(ends)) / (max(ends) - min(ends) or 1), 2)

    bars = []
    for step in table.steps[1:]:
        if figure := step.figures.get(column.key):
            text, is_gain = column.format_change(figure.change), (figure.change > 0) == (column.unit == TOKENS)
            interval = list(map(place, figure.interval or ()))
            bars.append(ChangeBar(step.model, text, is_gain, place(0), place(figure.change), interval))
    return bars
