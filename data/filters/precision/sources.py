"""Which word list each language of a job gets: the user's, one from calibrate.py, or FineWeb-2's.

FineWeb-2's are those of its commit d0defb2. With --thresholds nothing is downloaded unasked: they come from the clone
of FineWeb-2 that it names, or else from the cache.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llm_foundry.data.filters.fineweb.rules import Rejection
from llm_foundry.data.filters.fineweb.thresholds import check_finished, download_published, get_cached_path
from llm_foundry.data.filters.precision.flags import PrecisionOptions
from llm_foundry.data.filters.precision.languages import CONTAMINATED
from llm_foundry.data.filters.precision.word_list import WordList, parse_word_list
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.record_stage import UnitOutput
from llm_foundry.shared.stages.decision import find_stored_job
from llm_foundry.shared.stages.upgrades import keeps_old_rules
from llm_foundry.shared.utils.config import convert, parse_config, read_config, read_text
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.languages import find_language
from llm_foundry.shared.utils.logs import log

DERIVED_SUFFIX = ".words.txt"
_PUBLISHED = "misc/precision_filtering"
_NO_WORD = "no_listed_word"
_FEW_WORDS = 20
_FEW_LOSSES = 20  # fewer say nothing about a list
_ADVICE = "Read rejected/, and consider calibrate.py --neighbours or --no-precision-filter."
_OTHER_WAYS = "give --word-list or --no-precision-filter, or name a clone of FineWeb-2 as --thresholds"


@dataclass(frozen=True)
class PrecisionFilter:
    """The word lists of a job's languages, and its settings for the fingerprint."""

    lists: dict[str, WordList] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    allows_losses: bool = False

    def judge(self, record: Record) -> Rejection | None:
        """Judge a record by the list of the language that it is labelled with."""
        words = self.lists.get(record.metadata["language"])
        return words.judge(record) if words else None

    def reject(self, record: Record, rejection: Rejection, output: UnitOutput) -> None:
        """Reject a record, and count it for its language if it had no listed word."""
        if rejection.reason == _NO_WORD:
            output.tables[_NO_WORD][record.metadata["language"]] += 1
        output.reject(record, *rejection)

    def check_losses(self, counts: Mapping[str, Any]) -> None:
        """Stop if most of a language had no listed word. Only a reader can tell a poor list from a neighbour."""
        for language, lost in counts.get(_NO_WORD, {}).items():
            kept = counts["subsets"].get(language, 0) if "subsets" in counts else counts["written"]
            if lost > kept and lost >= _FEW_LOSSES and not self.allows_losses:
                raise UserError(
                    f"The word list of {language} rejected {lost:,} documents, which is more than it kept, and some "
                    "lists lack their language's commonest words. Read rejected/. If those are in another language, "
                    "add --allow-list-losses to finish, which keeps the work done. If not, add --overwrite, with "
                    "--no-precision-filter or a --word-list from calibrate.py --neighbours."
                )


def list_split_languages(languages: list[str], options: PrecisionOptions) -> list[str]:
    """Return the languages whose list needs their word splitter."""
    found = _find_lists(languages, options)
    return [name for name, path in found.items() if path is None or _read_own(name, path).needs_splitter]


def load_precision_filter(
    languages: list[str], options: PrecisionOptions, out: OutputOptions, download_only: bool
) -> PrecisionFilter:
    if options.word_list and not options.precision_filter:
        raise UserError("--word-list contradicts --no-precision-filter.")
    found = _find_lists(languages, options)
    own = {name: path for name, path in found.items() if path}
    if options.word_list and not download_only:  # an earlier step may not have made it yet
        _check_own(options.word_list, languages, own)
    if not own and (CONTAMINATED.isdisjoint(languages) or _was_begun_without(out, languages)):
        return PrecisionFilter()
    lists = {
        name: _read_own(name, path) if path else _load_published(name, options.thresholds, download_only)
        for name, path in found.items()
    }
    # Also without lists, which tells an output of --no-precision-filter from one that is older than the filter.
    settings = {"word_lists": {name: words.identity() for name, words in lists.items()}}
    return PrecisionFilter(lists, settings, options.allow_list_losses)


def _was_begun_without(out: OutputOptions, languages: list[str]) -> bool:
    stored = find_stored_job(out.output) or out.uploaded
    is_same = stored is not None and sorted(stored.get("settings", {}).get("least_scores", ())) == languages
    return is_same and keeps_old_rules(out, {"word_lists": {}}, "had no precision filter")


def _find_lists(languages: list[str], options: PrecisionOptions) -> dict[str, Path | None]:
    """Map each language that is filtered to the user's list, or to None for FineWeb-2's."""
    found = {name: _find_own(name, options) for name in languages if options.precision_filter}
    return {name: path for name, path in found.items() if path or name in CONTAMINATED}


def _find_own(language: str, options: PrecisionOptions) -> Path | None:
    """Look in --word-list, and then for calibrate.py's list in or beside --thresholds."""
    if given := options.word_list:
        if given.is_file() and _get_named_language(given) in (None, language):
            return given
        if found := _find_in_folder(given, f"{language}{DERIVED_SUFFIX}", f"{language}.txt"):
            return found
    path = options.thresholds
    return path and _find_in_folder(path.parent if path.is_file() else path, f"{language}{DERIVED_SUFFIX}")


def _get_named_language(path: Path) -> str | None:
    name = path.name.split(".")[0]
    return find_language(name) if len(name) == len("por_Latn") and "_" in name else None


def _find_in_folder(folder: Path, *names: str) -> Path | None:
    files = {file.name.lower(): file for file in folder.iterdir()} if folder.is_dir() else {}
    return next((files[name.lower()] for name in names if name.lower() in files), None)


def _check_own(given: Path, languages: list[str], own: dict[str, Path]) -> None:
    if not given.exists():
        raise UserError(f"--word-list {given}: no such file or folder.")
    check_finished(given)
    users = [name for name, path in own.items() if given in (path, path.parent)]
    if not users:
        advice = f"A list is named after its language, as in {languages[0]}.txt."
        raise UserError(f"--word-list {given} has no list for {' or '.join(languages)}. {advice}")
    if given.is_file() and len(users) > 1:
        raise UserError(f"--word-list {given} is one list for several languages. Name it as in {languages[0]}.txt.")


def _read_own(language: str, path: Path) -> WordList:
    listed = parse_word_list(read_text(path), language, str(path))
    if sum(" " in word for word in listed.words) == len(listed.words):  # a few splitters' words may have a space
        raise UserError(f"{path} has no line that is a word of {language}. Give one word a line, and nothing else.")
    return listed


def _load_published(language: str, thresholds: Path | None, download_only: bool) -> WordList:
    names = [f"{_PUBLISHED}/wordlists-0.85/{language}.txt", f"{_PUBLISHED}/url_whitelist.json"]
    what = f"The precision filter's lists for {language}"
    if clone := thresholds and _find_clone(thresholds):
        words, urls = (clone / name for name in names)
    elif thresholds and not download_only and not all(get_cached_path(name).exists() for name in names):
        raise UserError(  # who names the thresholds expects no download
            f"{what} are not in {thresholds}. Fetch them by running the same command once with --download-only, "
            f"or {_OTHER_WAYS}."
        )
    else:
        advice = f"Run the same command with --download-only where there is a network, or {_OTHER_WAYS}."
        words = download_published(
            names[0], what, advice, lambda content, url: parse_word_list(content.decode(errors="replace"), "", url)
        )
        urls = download_published(names[1], what, advice, lambda content, url: parse_config(content, ".json", url))
    listed = parse_word_list(read_text(words), language, str(words))
    if len(listed.words) < _FEW_WORDS:
        log.warning(f"FineWeb-2's list for {language} has only {len(listed.words)} words to keep a page by. {_ADVICE}")
    terms = convert(read_config(urls).get(language[:3], []), list[str], f"{urls}: {language[:3]}")
    return replace(listed, url_terms=tuple(terms))


def _find_clone(thresholds: Path) -> Path | None:
    """--thresholds may be a clone of FineWeb-2, its `configs` folder, or a file in that."""
    path = thresholds.resolve()
    return next((folder for folder in (path, *path.parents[:2]) if (folder / _PUBLISHED).is_dir()), None)
