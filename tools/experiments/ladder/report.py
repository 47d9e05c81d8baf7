"""Reads a ladder's finished rungs, writes ladder.json, and says what it holds.

Beside `format` ("ladder"), `version` and the intervals' `level`, the file has the `law`'s constants; the `tokenizer`'s
hash and `seq_len`; `noise`, the standard deviation of a run's loss around the law, as a share of it; `held_out`, with
the largest `rung`, its `loss`, `forecast` and relative `error`; `forecasts`, each with its sizes, `flops`,
`times_compute`, `loss`, `low`, `high` and `notes`; `points`, one for each rung and seed; and `notes` on the whole fit.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from llm_foundry.shared.training.scaling_law import LADDER_FILE
from llm_foundry.shared.utils.files import write_json
from llm_foundry.shared.utils.formatting import format_list, strip_controls
from llm_foundry.shared.utils.logs import log
from llm_foundry.tools.curves.history import RunHistory
from llm_foundry.tools.experiments.grid import ExperimentGrid
from llm_foundry.tools.experiments.ladder.fit import LEVEL, LadderPoint
from llm_foundry.tools.experiments.ladder.forecast import LadderResult
from llm_foundry.tools.experiments.ladder.settings import ENOUGH_RUNGS, Ladder, Rung, is_enough
from llm_foundry.tools.experiments.results import RunResult


def write_ladder(root: Path, grid: ExperimentGrid, results: list[RunResult]) -> LadderResult | None:
    """Fit the baseline's rungs. Without a fit, no earlier one is left for plan.py to find."""
    if not grid.ladder:
        return None
    if not (result := _fit(Ladder.from_record(grid.ladder), grid.baseline, results)):
        (root / LADDER_FILE).unlink(missing_ok=True)
        return None
    write_json(root / LADDER_FILE, result.to_record())
    print("", *map(strip_controls, _describe(result)), sep="\n", flush=True)
    return result


def _fit(ladder: Ladder, baseline: str, results: list[RunResult]) -> LadderResult | None:
    rungs, own = {rung.name: rung for rung in ladder.rungs}, [each for each in results if each.run.variant == baseline]
    finished = [(rungs[str(each.run.size)], each.run.seed, each.history) for each in own if each.history]
    points = [_read_point(*each) for each in finished]
    whole = [(rung, history) for rung, _, history in finished if not rung.subset]
    sizes = {point.size: point.parameters for point in points}
    if not is_enough([(sizes[rung.size], rung.steps) for rung, _ in whole]):
        log.warning(f"There is no fit: it needs {ENOUGH_RUNGS}, finished and with different numbers of parameters.")
        return None
    manifest = whole[0][1].manifest
    result = LadderResult.of(points, ladder.targets, round(sum(map(_count_unique_tokens, manifest["mixture"]))))
    result = replace(result, tokenizer=manifest["settings"]["tokenizer"], seq_len=manifest.get("seq_len"))
    if missing := [f"{each.run.size} (seed {each.run.seed})" for each in own if not each.history]:
        return replace(result, notes=[f"Not finished, and so not fitted: {format_list(missing)}.", *result.notes])
    return result


def _read_point(rung: Rung, seed: int, history: RunHistory) -> LadderPoint:
    from transformers import AutoConfig

    from llm_foundry.distributed.modeling.flops import count_active_parameters
    from llm_foundry.shared.models.meta_model import build_empty_model

    parameters = count_active_parameters(build_empty_model(AutoConfig.from_pretrained(history.path.parent)))
    tokens, loss = history.manifest["counts"]["tokens"], max(history.series["eval_loss"].items())[1]
    seen = sum(min(source["tokens"], _count_unique_tokens(source)) for source in history.manifest["mixture"])
    return LadderPoint(rung.name, rung.size, rung.subset, seed, parameters, tokens, min(round(seen), tokens), loss)


def _count_unique_tokens(source: dict[str, Any]) -> float:
    """Return all that an entry of a model's `mixture` has to give."""
    return float(source["tokens"] and source["tokens"] / source.get("unique_epochs", source["epochs"]))


def _describe(result: LadderResult) -> list[str]:
    held = result.held_out
    lines = [f"The largest rung, {held.rung}, has a loss of {held.loss:.4f}."]
    lines[0] += f" A fit without it gives {held.forecast:.4f}, an error of {held.error:+.2%}."
    for each in result.forecasts:
        lines.append(
            f"Forecast for {each.parameters:,} parameters and {each.tokens:,} tokens from {each.unique_tokens:,} "
            f"unique ones: {each.loss:.4f}, with {LEVEL:.0%} from {each.low:.4f} to {each.high:.4f}."
        )
        lines += [f"  {note}" for note in each.notes]
    return lines + result.notes
