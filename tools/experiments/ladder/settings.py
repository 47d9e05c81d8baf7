"""An experiment's [ladder]: its rungs, and the runs that it is to forecast."""

from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any

from llm_foundry.shared.utils.config import build, check_keys, convert
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.tools.experiments.definition import MAX_RUNS, Experiment, normalize_names

MIN_SIZES, MIN_LENGTHS, MIN_RUNGS = 3, 3, 8
ENOUGH_RUNGS = f"{MIN_SIZES} sizes, {MIN_LENGTHS} lengths and {MIN_RUNGS} rungs"


@dataclass(frozen=True)
class ForecastTarget:
    """One of `[[ladder.forecasts]]`."""

    parameters: int
    tokens: int
    unique_tokens: int | None = None
    """Else those of the ladder's own text."""


@dataclass(frozen=True)
class LadderSettings:
    """The keys of `[ladder]`."""

    steps: Any
    """The runs' lengths: a list, or one for each size."""
    subsets: list[float] = field(default_factory=list)
    """Percentages of the text, on which all rungs are trained too."""
    forecasts: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Rung:
    """One size at one length, on all of the text or a percentage of it."""

    size: str
    steps: int
    subset: float | None

    @property
    def name(self) -> str:
        return f"{self.size}-{self.steps}" + (f"-on-{self.subset:g}pct" if self.subset else "")


@dataclass(frozen=True)
class Ladder:
    """A checked `[ladder]`, as the experiment's folder records it."""

    rungs: list[Rung]
    targets: list[ForecastTarget]

    @classmethod
    def read(cls, experiment: Experiment) -> "Ladder":
        where, sizes = f"{experiment.path} [ladder]", experiment.settings.sizes
        settings = build(LadderSettings, experiment.settings.ladder, where)
        by_size = settings.steps if isinstance(settings.steps, dict) else dict.fromkeys(sizes, settings.steps)
        check_keys(by_size := normalize_names(by_size, f"{where} steps"), sizes, f"{where} steps")
        lengths = {size: convert(by_size.get(size, []), list[int], f"{where}: steps") for size in sizes}
        for size, own in lengths.items():
            if not own or min(own) < 1 or len(set(own)) < len(own):
                raise UserError(f"{where}: the steps of '{size}' must be different numbers, such as [500, 1000, 2000].")
        subsets = list(dict.fromkeys(settings.subsets))
        if not all(0.001 <= percent < 100 for percent in subsets):
            raise UserError(f"{where}: subsets are percentages of the text, from 0.001 and below 100, such as [10].")
        pairs = [(size, steps) for size, own in lengths.items() for steps in own]
        if not is_enough(pairs):
            raise UserError(f"{where}: a fit needs {ENOUGH_RUNGS}. Add a [sizes.NAME], or more steps.")
        if (count := len(pairs) * (1 + len(subsets)) * len(experiment.list_runs()) // len(sizes)) > MAX_RUNS:
            raise UserError(f"{where} has {count:,} runs, and the limit is {MAX_RUNS:,}.")
        targets = [build(ForecastTarget, each, f"{where} forecasts") for each in settings.forecasts]
        if any(value is not None and not 0 < value < 1e18 for each in targets for value in asdict(each).values()):
            raise UserError(f"{where} forecasts: parameters and tokens are counts from 1 and below 1e18, such as 2e9.")
        rungs = [Rung(size, steps, subset) for subset, (size, steps) in product([None, *subsets], pairs)]
        return cls(rungs, targets)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Ladder":
        return cls([Rung(**each) for each in record["rungs"]], [ForecastTarget(**each) for each in record["targets"]])


def is_enough(rungs: list[tuple[Any, Any]]) -> bool:
    """Tell whether these pairs of a size and a length determine the law, even without the largest."""
    sizes, lengths = ({rung[side] for rung in rungs} for side in (0, 1))
    return len(sizes) >= MIN_SIZES and len(lengths) >= MIN_LENGTHS and len(set(rungs)) >= MIN_RUNGS
