"""A model's shape, and the figures and curves of its training.

A branch's steps, tokens and time include those of the run that it started from, but its energy does not.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from llm_foundry.shared.stages.metrics import METRICS
from llm_foundry.shared.utils.config import diff_settings
from llm_foundry.shared.utils.files import read_json
from llm_foundry.shared.utils.formatting import format_number
from llm_foundry.tools.curves.history import RunHistory
from llm_foundry.tools.curves.summary import PLOTS, find_loss_limit
from llm_foundry.tools.reporting.charts import Chart, make_chart
from llm_foundry.tools.reporting.formatting import Facts, format_count, format_percent, format_time
from llm_foundry.tools.reporting.stages import StageInfo

METHODS = {
    "distributed/train.py": "pretraining",
    "distributed/export.py": "a checkpoint of pretraining",
    "alignment/sft.py": "supervised fine-tuning",
    "alignment/dpo.py": "preference training (DPO)",
    "alignment/distill.py": "distillation",
    "alignment/grpo.py": "reinforcement learning (GRPO)",
    "alignment/reward.py": "training as a reward model",
    "merge/combine.py": "a merge",
    "merge/transplant.py": "a change of tokenizer",
    "tools/resize_embeddings.py": "resized embeddings",
    "tools/reset_weights.py": "a reset of some weights",
}
_LARGEST_HEADER = 100 << 20  # safetensors' own limit
_SHAPE = {
    "model_type": "Architecture",
    "num_hidden_layers": "Layers",
    "hidden_size": "Hidden size",
    "vocab_size": "Vocabulary",
    "dtype": "Stored as",
}
_CURVES = {"reward": "reward", "loss": "loss", "rewards/accuracies": "share of pairs ranked correctly"}
_CURVES |= {key: PLOTS[key] for key in ("tokens_per_second", "learning_rate", "grad_norm", "mfu")}


@dataclass(frozen=True)
class TrainingSummary:
    """The figures and curves of one training run."""

    stage: StageInfo
    summary: dict[str, float]
    charts: list[Chart]
    changes: list[str]
    """What was changed when the run was continued."""

    @property
    def facts(self) -> Facts:
        shown: tuple[tuple[str, str, Callable[[float], str]], ...] = (
            ("steps", "Steps", format_number),
            ("tokens", "Tokens", format_count),
            ("last_reward", "Last reward", format_number),
            ("last_loss", "Last loss", format_number),
            ("last_eval_loss", "Validation loss", format_number),
            ("tokens_per_second", "Tokens per second", lambda speed: format_count(round(speed))),
            ("hours", "Time in steps", lambda hours: format_time(3600 * hours)),
            ("mfu", "MFU", format_percent),
            ("skipped_steps", "Skipped steps", lambda count: format_number(count) if count else ""),
            ("steps_without_a_finite_loss", "Steps without a finite loss", format_number),
        )
        known = ((label, show(self.summary[key])) for key, label, show in shown if key in self.summary)
        return [(label, text) for label, text in known if text]


def read_trainings(stages: list[StageInfo]) -> list[TrainingSummary]:
    found = []
    for stage in stages:
        if (path := stage.folder / METRICS).is_file() and (stage.manifest or path.stat().st_size):
            with stage.note_damage("its metrics"):
                history = RunHistory.read(path)
                found.append(TrainingSummary(stage, history.summarize(nodes=None), _charts(history), _changes(stage)))
    return found


def _changes(stage: StageInfo) -> list[str]:
    def sources(stretch: dict[str, Any]) -> list[Any]:
        return [{key: value for key, value in source.items() if key != "rows"} for source in stretch["data"]]

    found = []
    for before, after in pairwise(stage.manifest.get("stretches", ())):
        old, new = (each["training"] | {"rows per step": each.get("batch_rows")} for each in (before, after))
        changes = diff_settings(old, {key: new.get(key) for key in old} if before.get("reconstructed") else new)
        changes += ["other data"] * (sources(before) != sources(after))
        found.append(f"From step {after['first_step']:,}: {'; '.join(changes) or 'continued'}.")
    return found


def _charts(history: RunHistory) -> list[Chart]:
    """What the trainer optimises is first, and its speed second."""
    charts, aim = [], "reward" if "reward" in history.series else "loss"
    for key in dict.fromkeys([aim, "tokens_per_second", *_CURVES]):
        if key in history.series:
            title = _CURVES[key]
            names = {"training": key, "validation": f"eval_{key}"}
            series = {label: history.series[name] for label, name in names.items() if name in history.series}
            top = find_loss_limit([history]) if key == "loss" else None
            charts.append(make_chart(title[0].upper() + title[1:], series, key not in ("loss", "reward"), top))
    return charts


@dataclass
class ModelSummary:
    """A finished model's size and architecture."""

    stage: StageInfo
    parameters: int | None = None
    architecture: str = ""
    shape: Facts | None = None

    @classmethod
    def of(cls, stage: StageInfo) -> "ModelSummary":
        model = cls(stage)
        with stage.note_damage("its model"):
            config = read_json(stage.folder / "config.json")
            model.architecture = "".join((config.get("architectures") or [])[:1])
            model.shape = [(label, format_number(config[key])) for key, label in _SHAPE.items() if config.get(key)]
            model.parameters = sum(map(_parameters, stage.folder.glob("model*.safetensors"))) or None
        return model

    @property
    def lineage(self) -> list[StageInfo]:
        """The models that its weights come from, and itself. A teacher or a writer of its data is not among them."""
        found = {self.stage}
        for stage in reversed(chain := self.stage.chain()):
            models = {parent for parent in stage.parents if parent.kind == "model" and parent is not stage.teacher}
            found |= models if stage in found else set()
        return [stage for stage in chain if stage in found]

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(METHODS.get(stage.script, stage.script) for stage in self.lineage))


def _parameters(path: Path) -> int:
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _LARGEST_HEADER)))
    return sum(math.prod(tensor["shape"]) for name, tensor in header.items() if name != "__metadata__")
