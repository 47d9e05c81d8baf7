"""All that the page and the cards say about a run folder."""

from dataclasses import dataclass
from pathlib import Path

from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.formatting import format_list
from llm_foundry.tools.reporting.documents import GRADERS, Sieve, funnels
from llm_foundry.tools.reporting.lineage import Lineage
from llm_foundry.tools.reporting.models import Model, Training, trainings
from llm_foundry.tools.reporting.scores import Panel, panels
from llm_foundry.tools.reporting.stages import Stage, find_stages
from llm_foundry.tools.reporting.vocabularies import Comparison, Vocabulary, comparisons, vocabularies


@dataclass(frozen=True)
class ReportOptions:
    input: Path
    model: Path | None = None
    dataset: Path | None = None
    excerpts: int = 3


@dataclass(frozen=True)
class Run:
    name: str
    stages: list[Stage]
    model: Model | None
    dataset: Stage | None
    funnels: list[list[Sieve]]
    vocabularies: list[Vocabulary]
    comparisons: list[Comparison]
    trainings: list[Training]
    panels: list[Panel]

    @classmethod
    def read(cls, options: ReportOptions, output: Path) -> "Run":
        lineage = Lineage(find_stages(options.input, output))
        stages = lineage.stages
        model = _model(stages, options)
        return cls(
            options.input.resolve().name,
            stages,
            Model.of(model) if model else None,
            _dataset(stages, model, options),
            funnels(stages, options.excerpts),
            vocabularies(stages, with_text=options.excerpts > 0),
            comparisons(stages),
            trainings(stages),
            panels(lineage),
        )


def _model(stages: list[Stage], options: ReportOptions) -> Stage | None:
    models = [stage for stage in stages if stage.kind == "model"]
    if options.model:
        return _named("--model", options.model, options.input, models)
    return max(models, key=lambda stage: (stage.script != "alignment/reward.py", len(stage.chain())), default=None)


def _dataset(stages: list[Stage], model: Stage | None, options: ReportOptions) -> Stage | None:
    """Prefer text to tokens, and what the first model of the chain read to other data. Then take the last stage."""
    datasets = [stage for stage in stages if stage.kind in ("records", "tokens", "packed")]
    if options.dataset:
        return _named("--dataset", options.dataset, options.input, datasets)
    trained = [stage for stage in (model.chain() if model else ()) if stage.kind == "model" and stage.sources]
    used = trained[0].data_chain() if trained else []

    def merit(stage: Stage) -> tuple[bool, bool, bool, int, int]:
        steps, written = len(stage.data_chain()), stage.counts.get("written", 0)
        return stage.script not in GRADERS, stage.kind == "records", stage in used, steps, written

    return max(datasets, key=merit, default=None)


def _named(flag: str, given: Path, root: Path, choices: list[Stage]) -> Stage:
    for place in (root / given, given):
        for stage in choices:
            if stage.folder.resolve() == place.resolve():
                return stage
    names = format_list([stage.name for stage in choices], 20) or "none"
    raise UserError(f"{flag} {given} is no finished stage of that kind in {root}. It has: {names}.")
