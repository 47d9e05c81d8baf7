"""The GPU check's results, and its report."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from llm_foundry.shared.utils.formatting import Markdown, escape_markdown, format_markdown_table

# Tokens per second of a 1B dense model at length 4,096 on an H100, as OLMo-core publishes them.
H100_TARGETS = {"bf16": 55_000, "fp8": 65_000}
MFU_TARGET = 0.5
CheckStatus = Literal["passed", "failed", "skipped", "measured"]


@dataclass(frozen=True)
class CheckResult:
    """The status and figures of one check or measurement."""

    part: str
    name: str
    status: CheckStatus
    figures: dict[str, Any] = field(default_factory=dict)
    note: str = ""

    @classmethod
    def from_limits(cls, part: str, name: str, note: str = "", **limited: tuple[float, float]) -> "CheckResult":
        """Pass if each figure is at most its limit."""
        passed = all(figure <= limit for figure, limit in limited.values())
        figures = {key: figure for key, (figure, _) in limited.items()}
        limits = ", ".join(f"{key} {limit:g}" for key, (_, limit) in limited.items())
        return cls(part, name, "passed" if passed else "failed", figures, f"limits: {limits}. {note}".strip())


def read_results(path: Path) -> list[CheckResult]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [CheckResult(**json.loads(line)) for line in lines if line.endswith("\n")]  # a kill may cut the last


def add_ratios(results: list[CheckResult], on_h100: bool) -> None:
    """Set speeds against the peer's and the targets, and each world's against that of one node."""
    measured = {(each.part, each.name): each.figures for each in results if each.status == "measured"}
    peer, worlds = measured.get(("speed", "Trainer")), [own for (part, _), own in measured.items() if part == "scaling"]
    for name, target in H100_TARGETS.items():
        if ours := measured.get(("speed", name)):
            ours |= {"ratio_to_trainer": ours["tokens_per_second"] / peer["tokens_per_second"]} if peer else {}
            if on_h100:
                ours |= {"share_of_target": ours["tokens_per_second"] / target}
                ours |= {"share_of_mfu_target": ours["mfu"] / MFU_TARGET}
    if one_node := [world for world in worlds if world["nodes"] == 1]:
        for world in worlds:
            world["efficiency"] = world["tokens_per_second_per_rank"] / one_node[-1]["tokens_per_second_per_rank"]


def format_report(machine: dict[str, Any], results: list[CheckResult]) -> str:
    def cell(value: Any) -> str:
        return (f"{value:,.0f}" if value >= 1000 else f"{value:.3g}") if isinstance(value, float) else str(value)

    counts = {status: sum(each.status == status for each in results) for status in ("passed", "failed", "skipped")}
    lines = ["# GPU check", "", ", ".join(f"{count} {status}" for status, count in counts.items()) + ".", ""]
    lines += [f"- {key}: {escape_markdown(cell(value))}" for key, value in machine.items()]
    for part in dict.fromkeys(each.part for each in results):
        rows = []
        for each in (each for each in results if each.part == part):
            figures = ", ".join(f"{key.replace('_', ' ')} {cell(value)}" for key, value in each.figures.items())
            status = Markdown("**FAILED**") if each.status == "failed" else each.status
            rows.append([each.name, status, figures, each.note])
        lines += ["", f"## {part.capitalize()}", "", format_markdown_table(["What", "Result", "Figures", "Note"], rows)]
    return "\n".join(lines) + "\n"
