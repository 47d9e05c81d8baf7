"""Pass rates by task, language and difficulty.

report.json has `count`, `mean_reward`, `pass_rate` and, where rewards are corrected for it, `chance`. They are given in
total, `by_task`, `by_language`, `by_difficulty`, and in `cells` for each combination.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llm_foundry.alignment.gym.grading.lengths import draw_lengths, print_lengths, summarize_lengths
from llm_foundry.alignment.gym.scoring import GymScore
from llm_foundry.alignment.gym.tasks import load_task
from llm_foundry.shared.stages.decision import find_stored_job
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.versions import read_versioned
from llm_foundry.shared.utils.logs import log

FORMAT_VERSION = 1
REPORT = "report.json"
_GROUPINGS = ("task", "language", "difficulty")
_TABLES = ("tried", "passed", "reward_ppm", "chance_ppm")


class ScoreCounts:
    """Counts of scores by task, language and difficulty, as tables of numbers that a stage can add up."""

    def __init__(self) -> None:
        self.counts: dict[str, Counter[str]] = {name: Counter() for name in ("outcomes", "lengths", *_TABLES)}

    def add(self, row: Mapping[str, Any], result: GymScore) -> None:
        cell = "/".join(str(row.get(name) or "none") for name in _GROUPINGS)
        self.counts["outcomes"][result.outcome] += 1
        self.counts["tried"][cell] += 1
        self.counts["passed"][cell] += result.reward == 1
        self.counts["reward_ppm"][cell] += round(result.reward * 1e6)
        self.counts["chance_ppm"][cell] += round(result.chance * 1e6)
        self.add_length(row, "count")
        self.add_length(row, "passed", result.reward == 1)

    def add_length(self, row: Mapping[str, Any], what: str, count: int = 1) -> None:
        if length := row.get("haystack_tokens"):
            self.counts["lengths"][f"{length}/{row['task']}/{what}"] += count


def get_reward_settings(output: Path) -> dict[str, Any]:
    """Return the fingerprint's entry for the correction for chance.

    The first release had neither. An output of its own goes without the entry, unless that would change a reward in it.
    """
    stored = find_stored_job(output)
    if stored is None or "chance_corrected" in stored["settings"]:
        return {"chance_corrected": True}
    if (output / REPORT).exists():
        tasks = [] if "chance" in (report := read_report(output)) else list(report["by_task"])
    else:
        done = [marker["result"] for marker in OutputDir(output).list_markers() if "chance_ppm" not in marker["result"]]
        tasks = [cell.split("/")[0] for counts in done for cell in counts.get("tried", ())]
    return {"chance_corrected": True} if any(load_task(task).is_guessable for task in tasks) else {}


def write_report(folder: OutputDir, counts: dict[str, Any]) -> None:
    """Move the tables from a stage's counts into its report."""
    tables = [counts.pop(name, {}) for name in _TABLES]
    tried = tables[0]

    def figures(cells: list[str]) -> dict[str, float]:
        count, passes, reward, chance = (sum(table.get(cell, 0) for cell in cells) for table in tables)
        divisor = max(count, 1)
        means = {"mean_reward": round(reward / 1e6 / divisor, 6), "chance": round(chance / 1e6 / divisor, 6)}
        return {"count": count, "pass_rate": passes / divisor} | means

    report: dict[str, Any] = {"format_version": FORMAT_VERSION, **figures(list(tried))}
    report |= {"outcomes": counts.get("outcomes", {}), "left_out": counts["rejected"]}
    for place, grouping in enumerate(_GROUPINGS):
        groups = defaultdict(list)
        for cell in tried:
            groups[cell.split("/", 2)[place]].append(cell)
        report[f"by_{grouping}"] = {name: figures(cells) for name, cells in sorted(groups.items())}
    report["cells"] = [dict(zip(_GROUPINGS, cell.split("/", 2), strict=True)) | figures([cell]) for cell in tried]
    if lengths := summarize_lengths(counts.pop("lengths", {})):
        report["by_length"] = lengths
        draw_lengths(folder, lengths)
    folder.write_text(REPORT, json.dumps(report, ensure_ascii=False, indent=1))
    if errors := report["outcomes"].get("error"):
        log.warning(f"A verifier failed on {errors:,} completion(s), which count as wrong. Their `detail` says why.")
    if timeouts := report["outcomes"].get("timeout"):
        log.warning(f"{timeouts:,} completion(s) passed the limits on work, and count as wrong.")


def read_report(output: Path) -> dict[str, Any]:
    return read_versioned(output / REPORT, FORMAT_VERSION)


def print_report(output: Path) -> None:
    if not (output / REPORT).exists():  # after a dry run, or while other jobs work
        return
    report = read_report(output)
    tables = {grouping: report[f"by_{grouping}"] for grouping in _GROUPINGS} | {"total": {"all": report}}
    for grouping, table in tables.items():
        print(f"{grouping:<22}{'count':>8}{'passed':>9}{'reward':>9}")
        for name, found in table.items():
            print(f"  {name:<20}{found['count']:>8,}{found['pass_rate']:>9.1%}{found['mean_reward']:>9.3f}")
    if "by_length" in report:
        print_lengths(report["by_length"])
    print("outcomes:", ", ".join(f"{name} {count:,}" for name, count in report["outcomes"].items()))
    if left_out := report.get("left_out"):
        print("not in these rates:", ", ".join(f"{reason} {count:,}" for reason, count in left_out.items()))
