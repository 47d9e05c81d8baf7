"""What plan.py --ladder checks, and says, before it trusts a user's own scaling law."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_foundry.distributed.planner.explanation import TrainingText
from llm_foundry.distributed.planner.sizing import SizedRun
from llm_foundry.shared.training.scaling_law import ScalingLaw, read_ladder
from llm_foundry.shared.utils.errors import UserError


@dataclass(frozen=True)
class FittedLadder:
    """A ladder.json."""

    path: Path
    law: ScalingLaw
    record: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "FittedLadder":
        law, record = read_ladder(path)
        if missing := [key for key in ("tokenizer", "points", "held_out") if not record.get(key)]:
            raise UserError(f"--ladder {path} has no '{missing[0]}'. Write it again with experiment.py --report-only.")
        return cls(path, law, record)

    def check_tokenizer(self, text: TrainingText) -> None:
        if text.tokenizer != self.record["tokenizer"]:
            raise UserError(
                f"--ladder {self.path} was fitted with another tokenizer, and its law holds for that one only. "
                "Take the ladder's, or run the ladder with yours."
            )

    def check_reach(self, run: SizedRun, limit: float) -> None:
        if max(self._compare_with_rungs(run)) > limit:
            raise UserError(
                f"--ladder {self.path} is too small: these GPU hours allow a run of {self._describe_reach(run)}, and "
                f"the limit is {limit:g} times. Add larger or longer rungs, take fewer hours, leave out --ladder for "
                "the published law, or raise --max-extrapolation."
            )

    def list_caveats(self, run: SizedRun, text: TrainingText) -> list[str]:
        error, seq_len = self.record["held_out"]["error"], self.record.get("seq_len")
        caveats = [f"This run has {self._describe_reach(run)}."]
        caveats.append(f"Fitted without its largest rung, the ladder's law misses that by {error:+.2%}.")
        if seq_len and seq_len != text.seq_len:
            caveats.append(f"The loss is for the ladder's rows of {seq_len:,} tokens. Rows of other lengths shift it.")
        return caveats + [f"Of the ladder: {note}" for note in self.record.get("notes", ())]

    def _compare_with_rungs(self, run: SizedRun) -> tuple[float, float]:
        parameters, tokens = (max(point[key] for point in self.record["points"]) for key in ("parameters", "tokens"))
        return run.model.parameters / parameters, run.tokens / tokens

    def _describe_reach(self, run: SizedRun) -> str:
        parameters, tokens = self._compare_with_rungs(run)
        return f"{parameters:,.1f} times the most parameters of any rung, and {tokens:,.1f} times the most tokens"
