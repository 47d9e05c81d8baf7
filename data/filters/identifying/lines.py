"""Lines in another language inside a page, such as menus and cookie notices.

A line is foreign if it has 20 letters, another language scores 0.65, and the page's own under 0.02. Three or more
shorter lines in a row are judged together. The language's other scripts and the rest of its macrolanguage are never
foreign. The counts are of the pages that were written, also of one that a later --append finds to be a duplicate.
Conversations are not checked.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Any

from llm_foundry.data.filters.fineweb.rules import Rejection
from llm_foundry.data.filters.identifying.blocks import LanguageIdentifier
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.record_stage import UnitOutput
from llm_foundry.shared.utils.languages import get_neighbours

# An identifier errs on short texts. docs/performance.md has what these limits cost in true lines.
MIN_LETTERS, MIN_MENU_LINES = 20, 3
MIN_SCORE, MAX_OWN_SCORE = 0.65, 0.02
MOST_REMOVED_SHARE = 0.5
_NO_LANGUAGE = ("und", "zxx")


@dataclass(frozen=True)
class PageLines:
    """What was found in one page."""

    total: int = 0
    """Its lines that have a letter."""
    foreign: dict[int, str] = field(default_factory=dict)
    """The language of each foreign line, by the line's index."""
    rejection: Rejection | None = None

    def add_to(self, output: UnitOutput) -> None:
        if self.total:
            output.tables["lines"].update(checked=self.total, foreign=len(self.foreign))
            output.tables["foreign_lines"].update(self.foreign.values())


@dataclass(frozen=True)
class LineFilter:
    """Finds the foreign lines of a labelled record. `action` is ignore, count or remove."""

    scorer: LanguageIdentifier
    action: str

    def settings(self) -> dict[str, Any]:
        """Counting changes no record, so it is the job that it was before lines were counted."""
        return {} if self.action == "count" else {"foreign_lines": self.action}

    def apply(self, record: Record) -> PageLines:
        """Find the lines, and remove them if asked to. A page that would lose most of its letters is rejected whole."""
        if self.action == "ignore" or record.fields is not None:
            return PageLines()
        lines = record.text.split("\n")
        letters = {index: count for index, line in enumerate(lines) if (count := sum(map(str.isalpha, line)))}
        # The only line of a page has been identified already.
        foreign = dict(self._find(lines, letters, record.metadata["language"])) if len(letters) > 1 else {}
        if foreign and self.action == "remove":
            if (share := sum(letters[index] for index in foreign) / sum(letters.values())) > MOST_REMOVED_SHARE:
                return PageLines(rejection=Rejection("mostly_foreign_lines", share, MOST_REMOVED_SHARE))
            record.text = "\n".join(line for index, line in enumerate(lines) if index not in foreign)
        return PageLines(len(letters), foreign)

    def _find(self, lines: list[str], letters: dict[int, int], language: str) -> Iterator[tuple[int, str]]:
        """Judge a long line alone, and a run of short ones, such as a menu, together."""
        lines = [line.lower() if line.isupper() else line for line in lines]  # fastText misreads capitals
        for is_long, group in groupby(letters, key=lambda index: letters[index] >= MIN_LETTERS):
            run = list(group)
            if is_long:
                yield from ((index, found) for index in run if (found := self._identify(lines[index], language)))
                continue
            if len(run) < MIN_MENU_LINES:
                continue
            # The page's own heading may follow the menu.
            menu = [index for index in run if self.scorer.scores(lines[index]).get(language, 0) < MAX_OWN_SCORE]
            is_enough = len(menu) >= MIN_MENU_LINES and sum(letters[index] for index in menu) >= MIN_LETTERS
            if is_enough and (found := self._identify(" ".join(lines[index] for index in menu), language)):
                yield from ((index, found) for index in menu)

    def _identify(self, text: str, language: str) -> str | None:
        """Return a text's language, if it is surely another than the page's."""
        scores = self.scorer.scores(text)
        best = next(iter(scores))
        is_sure = scores[best] >= MIN_SCORE and scores.get(language, 0) < MAX_OWN_SCORE
        return best if is_sure and best[:3] not in _get_own_codes(language) else None


@cache
def _get_own_codes(language: str) -> frozenset[str]:
    """One line cannot tell apart the members of a macrolanguage, such as Bosnian and Croatian."""
    return frozenset({language[:3], *get_neighbours(language[:3]), *_NO_LANGUAGE})
