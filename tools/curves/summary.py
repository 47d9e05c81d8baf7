"""Runs side by side: a table, and as a stage also `summary.json` and plots.

`summary.json` has version 1. Long curves and branches are treated as in the report.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.plots import save_figure
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.formatting import format_magnitude, format_table
from llm_foundry.tools.curves.history import RunHistory

FORMAT_VERSION = 1
_MOST_POINTS = 400  # in a line; beyond that it shows means, over a band from the least to the greatest value
PLOTS = {
    "loss": "loss",
    "reward": "reward",
    "learning_rate": "learning rate",
    "grad_norm": "gradient norm",
    "tokens_per_second": "tokens per second",
    "mfu": "MFU",
    "gpu_memory_gib": "GPU memory (GiB)",
    "energy_kwh": "energy so far (kWh)",
    "emissions_kg": "emissions so far (kg CO₂e)",
}


def summarize(inputs: Sequence[Path], nodes: Sequence[int] | None, out: OutputOptions | None) -> None:
    if nodes and len(nodes) not in (1, len(inputs)):
        raise UserError(f"--nodes takes one number, or one for each of the {len(inputs)} runs.")
    runs = list(map(RunHistory.read, inputs))
    summaries = [run.summarize(nodes[number % len(nodes)] if nodes else None) for number, run in enumerate(runs)]
    hashes = [digest([run.series, summary]) for run, summary in zip(runs, summaries, strict=True)]
    summaries = [summary | run.summarize_validation() for run, summary in zip(runs, summaries, strict=True)]

    def work(folder: OutputDir) -> dict[str, Any]:
        entries = [{"run": run.name, **summary} for run, summary in zip(runs, summaries, strict=True)]
        folder.write_text(
            "summary.json", json.dumps({"format_version": FORMAT_VERSION, "runs": entries}, indent=2) + "\n"
        )
        for key in PLOTS:
            if any(key in run.series for run in runs):
                _plot(folder, key, runs)
        return {"kind": "summary", "counts": {"runs": len(runs)}}

    if out:
        sources = [{"name": f"run {number}", "hash": each} for number, each in enumerate(hashes, 1)]
        run_stage(StageJob(out.script, {"nodes": nodes}, sources, [run.path for run in runs]), out, work)
    names = dict.fromkeys(name for summary in sorted(summaries, key=len, reverse=True) for name in summary)
    rows = [[name.replace("_", " "), *(summary.get(name) for summary in summaries)] for name in names]
    print(format_table([["", *(run.name for run in runs)], *rows]))


def _plot(folder: OutputDir, key: str, runs: Sequence[RunHistory]) -> None:
    by_tokens = all("tokens" in run.series for run in runs)
    with save_figure(folder, f"{key}.png") as axes:
        lines, labels = [], []
        for number, run in enumerate(runs):
            for name, style, note in ((key, "-", ""), (f"eval_{key}", "o--", ", validation")):
                if name not in run.series:
                    continue
                places, values = (np.array(list(part), float) for part in (run.series[name], run.series[name].values()))
                if by_tokens:
                    tokens = {0: 0.0} | run.series["tokens"]
                    places = np.interp(places, list(tokens), list(tokens.values()))
                lines.append(_draw(axes, places, values, style + "." * (len(places) == 1 and not note), f"C{number}"))
                labels.append(("…" + run.name[-40:] if run.name[41:] else run.name) + note)
        axes.set(xlabel="tokens" if by_tokens else "step", ylabel=PLOTS[key])
        axes.xaxis.set_major_formatter(format_magnitude)
        if key == "grad_norm" and all(min(run.series.get(key, {0: 1}).values()) > 0 for run in runs):
            axes.set_yscale("log")  # or one spike would flatten the rest
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("{x:g}" if np.divide(*axes.get_ylim()[::-1]) < 10 else "")
        elif key not in ("loss", "reward"):
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        elif key == "loss" and (top := find_loss_limit(runs)) > (low := min(min(line.get_ydata()) for line in lines)):
            axes.set_ylim(low - 0.1 * (top - low), top + 0.05 * (top - low))
        if key == "tokens_per_second":
            axes.yaxis.set_major_formatter(format_magnitude)
        axes.grid(alpha=0.25)
        axes.legend(lines, labels, frameon=False)


def find_loss_limit(runs: Sequence[RunHistory]) -> float:
    """Leave out the first hundredth of each run, whose losses would flatten the rest."""
    own = [list(run.series[key].values()) for run in runs for key in ("loss", "eval_loss") if key in run.series]
    return max(max(values[len(values) // 100 :]) for values in own)


def downsample(places: Any, values: Any) -> tuple[Any, Any, tuple[Any, Any] | None]:
    """Return a line's points, and for a long one the band of least and greatest values that they stand for."""
    if len(places) <= _MOST_POINTS:
        return places, values, None
    starts = np.linspace(0, len(places), _MOST_POINTS, endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(places))
    band = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    return np.add.reduceat(places, starts) / sizes, np.add.reduceat(values, starts) / sizes, band


def _draw(axes: Any, places: Any, values: Any, style: str, colour: str) -> Any:
    places, values, band = downsample(places, values)
    if band:
        axes.fill_between(places, *band, color=colour, alpha=0.25, linewidth=0.5)
    return axes.plot(places, values, style, color=colour, linewidth=1.2, markersize=4)[0]
