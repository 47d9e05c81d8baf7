"""The funnel: how many documents each stage kept, why it rejected the others, and a few of those."""

import gzip
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_foundry.data.filters.personal.flags import KINDS
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.requirements import find_missing
from llm_foundry.tools.reporting.excerpts import HEAD_CHARACTERS, Excerpt, Redactor
from llm_foundry.tools.reporting.formatting import format_measure, format_percent
from llm_foundry.tools.reporting.stages import StageInfo, list_languages, sample_evenly

MOST_FILES, BYTES_PER_FILE, EXCERPT_CHARACTERS, MOST_REASONS = 8, 2 << 20, 500, 40
GRADERS = ("alignment/gym/score.py", "alignment/gym/assess.py")
_MEANINGS = {
    r"duplicate": "a copy or near copy of an earlier document",
    r"only_repeats": "all its text stood in earlier documents",
    r"duplicated_(\d+)_n_grams": r"too much of it is runs of \1 words that repeat",
    r"top_(\d+)_gram": r"one run of \1 words fills too much of it",
    r"dup_line_frac|char_dup_ratio": "too many lines repeat",
    r"gopher_short_doc": "too few words",
    r"gopher_long_doc": "too many words",
    r"gopher_below_alpha_threshold": "too many words without a letter",
    r"gopher_below_avg_threshold": "its words are too short",
    r"gopher_above_avg_threshold": "its words are too long",
    r"gopher_enough_stop_words": "too few of the language's commonest words",
    r"gopher_too_many_(end_)?ellipsis": "too many ellipses",
    r"gopher_too_many_(hashes|bullets)": r"too many \1",
    r"line_punct_ratio": "too few lines end a sentence",
    r"list_ratio": "too many line breaks for its words",
    r"other_language": "not in the wanted language",
    r"early_other_language": "not in the wanted language, by a check before extraction",
    r"low_language_score": "its language is too uncertain",
    r"no_listed_word": "no word that is typical of the language",
    r"neighbour_language": "more words that are typical of a close language",
    r"mostly_foreign_lines": "most of it is lines in another language",
    r"opt_out_noai": "the page says noai",
    r"opt_out_tdm": "its owner reserves text and data mining",
    r"opt_out_robots_txt": "its site's robots.txt disallows it for an AI crawler",
    r"not_html": "not a web page",
    r"no_text": "no main text was found",
    r"dropped_by_parser": "the parser returned nothing for it",
    r"dropped_by_(.+)": r"the block \1 dropped it, and gave no reason",
    r"contaminated": "shares text with a benchmark",
    r"no_score": "it has no score to select it by",
    r"in_positives": "it is one of the good examples too, so it is no bad one",
    r"not_sampled": "not drawn into the sample",
    r"low_score": "a classifier or a judge scored it too low",
    r"malformed": "could not be read as a record",
    r"over_budget": "past the budget of tokens; this stage counts packed rows, not documents",
    r"takedown": "on a takedown list; its text is not kept",
    r"zero_repeats": "the table of repeats gives its score none",
    r"cut_off": "the reply reached its token limit",
}


@dataclass
class RejectionReason:
    """One reason for which a stage rejected documents, with their count and a few of them."""

    name: str
    count: int
    excerpts: list[Excerpt] = field(default_factory=list)

    @property
    def meaning(self) -> str:
        matches = ((re.fullmatch(pattern, self.name), meaning) for pattern, meaning in _MEANINGS.items())
        return next((match.expand(meaning) for match, meaning in matches if match), "")


@dataclass(frozen=True)
class FilterStats:
    """What one stage read, kept and rejected."""

    stage: StageInfo
    read: int
    written: int
    reasons: list[RejectionReason]

    @property
    def rejected(self) -> int:
        return sum(reason.count for reason in self.reasons)

    @property
    def masked(self) -> list[tuple[str, int]]:
        """Each kind of personal data that it found, with how often."""
        counts = self.stage.counts.get("masked", {})
        return [(what, counts[kind]) for kind, what in KINDS.items() if kind in counts]

    @property
    def lost_by_source(self) -> list[tuple[str, int, int]]:
        """The sources that lost most to deduplication, each with what it lost and what it had."""
        removed, written = (self.stage.counts.get(f"{name}_by_source", {}) for name in ("removed", "written"))
        most = sorted(removed.items(), key=lambda pair: -pair[1])[:MOST_REASONS]
        return [(name, count, count + written.get(name, 0)) for name, count in most]

    @property
    def foreign_lines(self) -> str:
        """How many lines of the kept documents were in another language, if the stage looked."""
        if not (lines := self.stage.counts.get("lines")):
            return ""
        fate = "removed" if self.stage.settings.get("foreign_lines") == "remove" else "kept"
        return f"{lines.get('foreign', 0):,} of {lines.get('checked', 0):,}, {fate}"

    @property
    def shortened(self) -> str:
        """What it took out of documents, which their count does not show."""
        removed, read = (self.stage.counts.get(f"characters_{key}") for key in ("removed", "read"))
        if not (isinstance(removed, int) and isinstance(read, int) and removed):
            return ""
        return f"removed {removed:,} characters, or {format_percent(removed, read)} of the text"

    @classmethod
    def of(cls, stage: StageInfo, excerpts: int = 0) -> "FilterStats":
        reasons = list_reasons(stage.counts.get("rejected", {}))
        if excerpts and reasons:
            with stage.note_damage("its rejected documents"):
                _add_excerpts(stage, {reason.name: reason for reason in reasons[:MOST_REASONS]}, excerpts)
        return cls(stage, stage.counts["read"], stage.counts["written"], reasons)


def list_reasons(counts: dict[str, int]) -> list[RejectionReason]:
    """Return the commonest reasons, and one for all the others."""
    counted = sorted(counts.items(), key=lambda pair: -pair[1])
    left = dict(counted[MOST_REASONS:])
    rest = [RejectionReason(f"{len(left):,} rarer ones", sum(left.values()))] if left else []
    return [RejectionReason(name, count) for name, count in counted[:MOST_REASONS] if count] + rest


def is_filter(stage: StageInfo) -> bool:
    if not {"read", "written"} <= stage.counts.keys() or stage.script in GRADERS:
        return False
    return stage.kind in ("records", "tokens") or any(stage.counts.get("rejected", {}).values())


def build_funnels(stages: list[StageInfo], excerpts: int) -> list[list[FilterStats]]:
    """Group the stages by where their documents came from. Longer ways come first, each in one piece."""
    if excerpts and any(any(stage.counts.get("rejected", {}).values()) for stage in stages) and find_missing("data"):
        log.warning("No rejected documents are shown, since masking their personal data needs the data extra.")
        excerpts = 0
    ways = [list(filter(is_filter, stage.data_chain())) for stage in filter(is_filter, stages)]
    groups: list[list[StageInfo]] = []
    for way in sorted(ways, key=len, reverse=True):
        joined = [group for group in groups if set(way).intersection(group)]
        groups = [group for group in groups if group not in joined]
        groups.append(list(dict.fromkeys(stage for part in (*joined, way) for stage in part)))
    return [[FilterStats.of(stage, excerpts) for stage in group] for group in sorted(groups, key=len, reverse=True)]


def read_first_rows(stage: StageInfo, part: str) -> Iterator[dict[str, Any]]:
    """Yield the first rows of a few of a stage's files."""
    names = [name for name in stage.manifest["files"] if name.startswith(f"{part}/") and name.endswith(".jsonl.gz")]
    for name in sample_evenly([name for name in names if ".." not in Path(name).parts], MOST_FILES):
        if (stage.folder / name).is_file():
            with gzip.open(stage.folder / name) as file:
                lines = file.read(BYTES_PER_FILE).split(b"\n")[:-1]
            yield from map(json.loads, lines)


def get_text(row: dict[str, Any]) -> str:
    if isinstance(row.get("text"), str):
        return str(row["text"])
    if isinstance(turns := row.get("messages"), list) and all(isinstance(turn, dict) for turn in turns):
        return "\n".join(f"{turn.get('role')}: {turn.get('content')}" for turn in turns)
    return json.dumps({key: row[key] for key in row if key not in ("id", "metadata")}, ensure_ascii=False)


def describe_measure(measure: object, limit: object) -> str:
    """Say what a rule measured in a rejected record, if the record tells."""
    if not (isinstance(measure, int | float) and isinstance(limit, int | float) and math.isfinite(measure)):
        return ""
    return f"Measures {format_measure(measure, limit)}, at a limit of {limit:g}"


def _add_excerpts(stage: StageInfo, reasons: dict[str, RejectionReason], most: int) -> None:
    wanted = sum(min(most, reason.count) for reason in reasons.values())
    language = next(iter(list_languages(stage.data_chain())), "")  # for national phone numbers
    for row in read_first_rows(stage, "rejected"):
        metadata = row.get("metadata", {})
        if (reason := reasons.get(metadata.get("reason"))) and len(reason.excerpts) < most:
            name, url = (str(each or "")[:HEAD_CHARACTERS] for each in (row.get("id"), metadata.get("url")))
            note = describe_measure(metadata.get("measure"), metadata.get("limit"))
            redactor = Redactor(str(metadata.get("language") or language))
            head = get_text(row)[:HEAD_CHARACTERS]
            reason.excerpts.append(redactor.make_excerpt(name, url, head, note, EXCERPT_CHARACTERS))
            if not (wanted := wanted - 1):
                return
