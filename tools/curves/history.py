"""What a run's `metrics.jsonl` and manifest say, also while it trains."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from llm_foundry.shared.inputs.rows import decode_stream
from llm_foundry.shared.stages.manifest import Manifest, find_manifest
from llm_foundry.shared.stages.metrics import METRICS
from llm_foundry.shared.utils.errors import UserError

Series = dict[int, float]
"""Values by step."""


@dataclass(frozen=True)
class RunHistory:
    """A training run's metrics by step."""

    name: str
    path: Path
    series: dict[str, Series]
    manifest: Manifest
    """Empty while the run is unfinished."""

    @classmethod
    def read(cls, given: Path) -> "RunHistory":
        if not (path := given / METRICS if given.is_dir() else given).is_file():
            raise UserError(f"There is no {path}. Give a trainer's --output, a checkpoint, or their {METRICS}.")
        series: dict[str, Series] = {}
        with path.open("rb") as file:
            for number, text in enumerate(decode_stream(file, "utf-8"), 1):
                if not text.strip():
                    continue
                try:
                    line = json.loads(text)
                    step = int(line["step"])
                except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                    if not text.endswith("\n") and series:  # it is being written
                        break
                    raise UserError(f"{path}, line {number}, is not a JSON object with a step.") from None
                for key, value in line.items():
                    if isinstance(value, int | float) and math.isfinite(value):
                        series.setdefault(key, {})[step] = value
                    elif key == "loss":
                        series.setdefault("no_loss", {})[step] = 1
        if "loss" not in series:
            raise UserError(f"{path} has no step with a loss yet.")
        ordered = {key: dict(sorted(values.items())) for key, values in series.items()}
        manifest = find_manifest(path.parent) if path.name == METRICS else None
        return cls(str(given), path, ordered, manifest or {})

    def last(self, key: str) -> float | None:
        return next(reversed(self.series.get(key, {}).values()), None)

    @property
    def branch_step(self) -> int:
        """The step up to which a branch's metrics are its origin's. It is known once the branch has finished."""
        return int((self.manifest.get("settings", {}).get("branched_from") or [None, -1])[1])

    def get_own_last(self, key: str) -> float | None:
        return self.last(key) if max(self.series.get(key, ()), default=-1) > self.branch_step else None

    def list_intervals(self) -> dict[int, tuple[float, float]]:
        """Return the tokens and the seconds since the line before, for each line that has a speed."""
        found, before = {}, 0.0
        for step, tokens in self.series.get("tokens", {}).items():
            if rate := self.series.get("tokens_per_second", {}).get(step):
                found[step] = (tokens - before, (tokens - before) / rate)
            before = tokens
        return found

    def summarize(self, nodes: int | None) -> dict[str, float]:
        intervals, validation = self.list_intervals(), self.series.get("eval_loss", {})
        tokens, seconds = (sum(interval[part] for interval in intervals.values()) for part in (0, 1))
        best = min(validation, key=validation.__getitem__, default=None)
        mfu = {step: value for step, value in self.series.get("mfu", {}).items() if step in intervals}
        # The trainers add up all nodes and restarts themselves, so the node count only divides.
        energy = self.manifest.get("energy_kwh", self.get_own_last("energy_kwh"))
        inherited = max((n for step, n in self.series.get("tokens", {}).items() if step <= self.branch_step), default=0)
        figures = {
            "steps": self.last("step"),
            "tokens": self.last("tokens"),
            "skipped_steps": self.last("skipped_steps"),
            "steps_without_a_finite_loss": len(self.series.get("no_loss", ())) or None,
            "first_loss": next(iter(self.series["loss"].values())),
            "last_loss": self.last("loss"),
            "last_eval_loss": self.last("eval_loss"),
            "best_eval_loss": None if best is None else validation[best],
            "best_eval_step": best,
            "last_reward": self.last("reward"),
            "largest_grad_norm": max(self.series.get("grad_norm", {}).values(), default=None),
            "hours": seconds / 3600 if seconds else None,
            "node_hours": nodes * seconds / 3600 if nodes and seconds else None,
            "tokens_per_second": _ratio(tokens, seconds),
            "tokens_per_second_per_node": _ratio(tokens, seconds * (nodes or 0)),
            "mfu": _ratio(sum(mfu[step] * intervals[step][1] for step in mfu), sum(intervals[step][1] for step in mfu)),
            "gpu_memory_gib": max(self.series.get("gpu_memory_gib", {}).values(), default=None),
            "energy_kwh": energy,
            "energy_kwh_per_node": _ratio(energy, nodes),
            "energy_kwh_per_billion_tokens": _ratio(energy, ((self.last("tokens") or 0) - inherited) / 1e9),
            "emissions_kg": self.manifest.get("emissions_kg", self.get_own_last("emissions_kg")),
        }
        return {name: value for name, value in figures.items() if value is not None}

    def summarize_validation(self) -> dict[str, float]:
        """Return the scores of each validation set: the last ones, and those before training where the run has them."""
        figures: dict[str, float] = {}
        for key, values in self.series.items():
            if key.partition("/")[0] in ("eval_loss", "eval_bits_per_byte"):
                figures |= {f"initial_{key}": values[0]} if 0 in values else {}
                figures[f"last_{key}"] = values[max(values)]
        return figures


def _ratio(amount: float | None, per: float | None) -> float | None:
    return amount / per if amount is not None and per else None
