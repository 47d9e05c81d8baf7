"""A converted config: our sections, and what became of each key of the original."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from llm_foundry.distributed.converting.writing import to_toml
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.training.tracking_config import TrackingConfig
from llm_foundry.shared.utils.config import build
from llm_foundry.shared.utils.formatting import strip_controls

SPEED_ONLY = "it changes only speed, and the fastest that works is chosen"
FROM_ENVIRONMENT = "a secret belongs in {}, and in no file"


@dataclass
class ConvertedConfig:
    """The config for train.py, with an account of its keys."""

    sections: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    """The one without a name has train.py's flags."""
    fates: dict[str, str] = field(default_factory=dict)
    differences: list[str] = field(default_factory=list)
    """How the run will differ from the original's, whatever the keys say."""

    def map(self, keys: str, target: str, value: Any) -> None:
        """Set `target`, such as training.seed, for some keys of the original, which have spaces between them."""
        section, _, name = target.partition(".") if "." in target else ("", "", target)
        if value is not None:
            self.sections[section][name] = value
        for key in keys.split():
            self.fates[key] = "not set" if value is None else f"{target} = {to_toml(value)}"

    def drop(self, keys: str, reason: str) -> None:
        self.fates |= dict.fromkeys(keys.split(), f"dropped: {reason}")

    def check(self, where: str) -> None:
        for name, kind in {"training": TrainingConfig, "parallel": ParallelConfig, "tracking": TrackingConfig}.items():
            build(kind, self.sections.get(name, {}), f"{where} [{name}]")

    def describe(self, given: list[str]) -> list[str]:
        """Return a line for each given key, for each default that had to be written out, and for each difference."""
        lines = [f"{key}: {self.fates[key]}" for key in given]
        implied = (key for key, fate in self.fates.items() if key not in given and " = " in fate)
        lines += [f"{key}, by its default there: {self.fates[key]}" for key in implied]
        return list(map(strip_controls, [*lines, "", "Unlike there:", *(f"- {each}" for each in self.differences)]))
