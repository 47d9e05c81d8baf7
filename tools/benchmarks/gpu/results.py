"""The GPU check's results, and its report."""

import json
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from llm_foundry.shared.utils.errors import first_line
from llm_foundry.shared.utils.formatting import Markdown, escape_markdown, format_markdown_table

MFU_TARGET, SCALING_TARGET = 0.5, 0.9
PEER_CONFIG, PEERS = "llama-1b", ("Trainer", "torchtitan", "OLMo-core")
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


def run_each(part: str, checks: Mapping[str, Callable[[str], Iterator[CheckResult]]]) -> Iterator[CheckResult]:
    """Call each check with its title. One that raises has failed, and the next may not need what it did."""
    for title, check in checks.items():
        try:
            yield from check(title)
        except Exception as error:
            traceback.print_exc()
            yield CheckResult(part, title, "failed", note=first_line(error))


def read_results(path: Path) -> list[CheckResult]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [CheckResult(**json.loads(line)) for line in lines if line.endswith("\n")]  # a kill may cut the last


def add_ratios(results: list[CheckResult]) -> None:
    """Set speeds against the targets and the peers', and each world's against the smallest that its config fits."""
    measured = {each.name: each.figures for each in results if each.status == "measured"}
    smallest: dict[str, str] = {}
    for name, own in measured.items():
        config = name.partition(", ")[0]
        if "mfu" in own and name not in PEERS:
            own["share_of_mfu_target"] = own["mfu"] / MFU_TARGET
        if rate := own.get("tokens_per_second_per_rank"):
            if (first := smallest.setdefault(config, name)) != name:
                efficiency = rate / measured[first]["tokens_per_second_per_rank"]
                own |= {"efficiency": efficiency, "share_of_scaling_target": efficiency / SCALING_TARGET}
        elif config == PEER_CONFIG:
            for peer in (peer for peer in PEERS if peer in measured):
                own[f"ratio_to_{peer.lower()}"] = own["tokens_per_second"] / measured[peer]["tokens_per_second"]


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
