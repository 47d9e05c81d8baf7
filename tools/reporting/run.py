"""Reads a run's folder for the page and the cards.

Manifests, metrics and summaries are read whole, and the rest is sampled, so that a huge run takes no longer. So a rare
reason for rejection may have no excerpt.
"""

from dataclasses import dataclass
from pathlib import Path

from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.formatting import format_list
from llm_foundry.tools.reporting import vocabularies
from llm_foundry.tools.reporting.adaptations import AdaptationPanel, read_adaptation_panels
from llm_foundry.tools.reporting.corpus_figures import CorpusSummary, read_corpus_summaries
from llm_foundry.tools.reporting.filter_stats import GRADERS, FilterStats, build_funnels
from llm_foundry.tools.reporting.lineage import Lineage
from llm_foundry.tools.reporting.models import ModelSummary, TrainingSummary, read_trainings
from llm_foundry.tools.reporting.scores import JUDGE, JudgePanel, ScorePanel, read_judge_panels, read_score_panels
from llm_foundry.tools.reporting.stages import StageInfo, find_stages


@dataclass(frozen=True)
class ReportOptions:
    """The flags of report.py."""

    input: Path
    model: Path | None = None
    dataset: Path | None = None
    excerpts: int = 3


@dataclass(frozen=True)
class RunReport:
    """All that the page and the cards show."""

    name: str
    stages: list[StageInfo]
    model: ModelSummary | None
    dataset: StageInfo | None
    funnels: list[list[FilterStats]]
    corpora: list[CorpusSummary]
    tokenizers: list[vocabularies.TokenizerSummary]
    comparisons: list[vocabularies.ComparisonTable]
    trainings: list[TrainingSummary]
    panels: list[ScorePanel]
    judge_panels: list[JudgePanel]
    adaptations: list[AdaptationPanel]

    @classmethod
    def read(cls, options: ReportOptions, output: Path) -> "RunReport":
        lineage = Lineage(find_stages(options.input, output))
        stages = lineage.stages
        model = _pick_model(stages, options)
        return cls(
            options.input.resolve().name,
            stages,
            ModelSummary.of(model) if model else None,
            _pick_dataset(stages, model, options),
            build_funnels(stages, options.excerpts),
            read_corpus_summaries(stages),
            vocabularies.read_tokenizers(stages, with_text=options.excerpts > 0),
            vocabularies.read_comparisons(stages),
            read_trainings(stages),
            read_score_panels(lineage),
            read_judge_panels(stages),
            read_adaptation_panels(lineage, with_text=options.excerpts > 0),
        )


def _pick_model(stages: list[StageInfo], options: ReportOptions) -> StageInfo | None:
    models = [stage for stage in stages if stage.kind == "model"]
    if options.model:
        return _find_named("--model", options.model, options.input, models)
    return max(models, key=lambda stage: (stage.script != "alignment/reward.py", len(stage.chain())), default=None)


def _pick_dataset(stages: list[StageInfo], model: StageInfo | None, options: ReportOptions) -> StageInfo | None:
    """Prefer text to tokens, and what the first model of the chain read to other data. Then take the last stage."""
    datasets = [stage for stage in stages if stage.kind in ("records", "tokens", "packed")]
    if options.dataset:
        return _find_named("--dataset", options.dataset, options.input, datasets)
    trained = [stage for stage in (model.chain() if model else ()) if stage.kind == "model" and stage.sources]
    used = trained[0].data_chain() if trained else []

    def merit(stage: StageInfo) -> tuple[bool, bool, bool, int, int]:
        steps, written = len(stage.data_chain()), stage.counts.get("written", 0)
        return stage.script not in GRADERS, stage.kind == "records", stage in used, steps, written

    return max((stage for stage in datasets if stage.script != JUDGE), key=merit, default=None)


def _find_named(flag: str, given: Path, root: Path, choices: list[StageInfo]) -> StageInfo:
    for place in (root / given, given):
        for stage in choices:
            if stage.folder.resolve() == place.resolve():
                return stage
    names = format_list([stage.name for stage in choices], 20) or "none"
    raise UserError(f"{flag} {given} is no finished stage of that kind in {root}. It has: {names}.")
