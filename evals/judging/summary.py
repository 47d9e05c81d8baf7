"""Reading `summary.json`, and putting it into words for the terminal and the run's report.

In version 1, a figure that the data cannot give is null. Position, length and agreement are of the judged prompts.
win_rate, interval       the first model's mean score, with a 95% interval over prompts
prompts, wins, ties, losses, left_out   counts of prompts; those without a score are by reason
bounds                   the win rate if all that were left out were losses, and if they were wins
judge, verdicts, unreadable_verdicts    the judge's name, its answers, and those without a verdict
replies                  for each model: name, sampling, sampled, forfeits by reason, and without_prompt
position
  first_shown_win_rate, interval, biased   how often the reply shown first wins; biased if the interval lacks 0.5
  consistent, decided_by_position          the share on which both orders give the same score, and opposite winners
  win_rate_shown_first, win_rate_shown_second   the first model's win rate in each order
length
  mean_characters, longer_win_rate, interval    each model's length, and how often the longer reply wins
  controlled_win_rate, controlled_interval      the win rate if both replies were equally long
agreement
  labelled, rate, interval, rate_without_ties   how many decisions have a label, and the share that equal it
  kappa, kappa_interval, table                  the counts have people in rows, the judge in columns: win, tie, loss
"""

from pathlib import Path
from typing import Any

from llm_foundry.shared.stages.versions import read_versioned

SUMMARY, SUMMARY_VERSION = "summary.json", 1
MIN_KAPPA = 0.4  # below which agreement is at most "fair", in Landis and Koch's words
MAX_REVERSED = 0.25  # half of what tossing a coin gives


def read_summary(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / SUMMARY, SUMMARY_VERSION)


def _format(value: float | None, interval: list[float] | None = None, style: str = ".1%") -> str:
    if value is None:
        return "unknown"
    return f"{value:{style}}" + (f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else "")


def list_figures(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the main figures, each with its label."""
    first, second = summary["replies"]
    position, length, agreement = summary["position"], summary["length"], summary["agreement"]
    figures = [
        (f"win rate of {first['name']} against {second['name']}", _format(summary["win_rate"], summary["interval"])),
        ("at equal length", _format(length["controlled_win_rate"], length["controlled_interval"])),
        ("wins, ties, losses", ", ".join(f"{summary[key]:,}" for key in ("wins", "ties", "losses"))),
        ("cut off or empty", " against ".join(f"{sum(side['forfeits'].values()):,}" for side in (first, second))),
        ("unreadable verdicts", f"{summary['unreadable_verdicts']:,} of {summary['verdicts']:,}"),
        ("the reply shown first wins", _format(position["first_shown_win_rate"], position["interval"])),
        ("same verdict in both orders", _format(position["consistent"])),
        ("the longer reply wins", _format(length["longer_win_rate"], length["interval"])),
    ]
    if agreement:
        figures += [
            (f"agreement with {agreement['labelled']:,} labels", _format(agreement["rate"], agreement["interval"])),
            ("Cohen's kappa", _format(agreement["kappa"], agreement["kappa_interval"], ".2f")),
        ]
    return figures


def list_warnings(summary: dict[str, Any]) -> list[str]:
    """Return what a reader must know before trusting the win rate."""
    position, length, found = summary["position"], summary["length"], []
    if left_out := summary["left_out"]:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in left_out.items())
        low, high = summary["bounds"]
        found.append(
            f"{sum(left_out.values()):,} of {summary['prompts']:,} prompts have no score ({reasons}). "
            f"With them, the win rate could be anything from {low:.1%} to {high:.1%}."
        )
    if position["biased"]:
        place = "first" if position["first_shown_win_rate"] > 0.5 else "second"
        found.append(
            f"The judge is biased towards the reply that it is shown {place}. Position alone decided "
            f"{position['decided_by_position']:.1%} of the prompts, which count as ties."
        )
    elif (position["decided_by_position"] or 0) > MAX_REVERSED:
        found.append(
            f"The judge changed its winner with the order on {position['decided_by_position']:.1%} of the prompts."
        )
    if (interval := length["controlled_interval"]) and not interval[0] <= summary["win_rate"] <= interval[1]:
        found.append(
            f"Length explains some of the win rate: at equal length it is {length['controlled_win_rate']:.1%}."
        )
    elif not interval and length["mean_characters"]:
        found.append(
            "Length cannot be told apart from quality: each model needs more prompts on which it is the shorter."
        )
    if (kappa := (summary["agreement"] or {}).get("kappa")) is not None and kappa < MIN_KAPPA:
        found.append("The judge agrees poorly with the labels. Try a stronger one, or another --judge-prompt.")
    for side in summary["replies"]:
        if side["sampled"]:
            found.append(f"The replies of {side['name']} were sampled, so another seed would give another win rate.")
        if side["without_prompt"]:
            found.append(f"{side['without_prompt']:,} replies of {side['name']} have an id that no prompt has.")
    first, second = (side["sampling"] for side in summary["replies"])
    if first and second and first != second:
        names = {name for a in first for b in second for name in a | b if a.get(name) != b.get(name)}
        found.append(f"The two models' replies were made with different settings: {', '.join(sorted(names))}.")
    return found
