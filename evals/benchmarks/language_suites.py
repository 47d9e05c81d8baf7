"""Resolving --language: the tasks that the installed harness has for a language, from the names in its index.

MultiBLiMP has Croatian and Serbian under hbs_Latn. Serbian tasks whose names give no script are left out, and so are
Global PIQA's dialects of Serbian, Slovak and Slovene: name them in --benchmarks. A language without tasks is an error,
or a warning if the command also has --benchmarks.
"""

import functools
from dataclasses import dataclass

from llm_foundry.evals.benchmarks.definitions import index_harness_tasks
from llm_foundry.evals.benchmarks.families import FAMILIES, NATIVE, TaskFamily
from llm_foundry.shared.utils.languages import (
    LanguageTag,
    find_language_by_name,
    find_language_tag,
    get_neighbours,
    parse_language_tag,
)


@dataclass(frozen=True)
class LanguageTask:
    """A task or group of the harness whose language is known."""

    name: str
    family: TaskFamily
    tag: LanguageTag
    variant: str | None
    """The first four letters of a country's or a dialect's name."""

    @property
    def origin(self) -> str:
        return NATIVE if self.tag.code == "eng_Latn" else self.family.origin


def identify_task(name: str) -> LanguageTask | None:
    for family in FAMILIES:
        if found := family.match(name):
            code, variant = found
            tag = find_language_tag(code) or find_language_by_name(code)
            # Serbian is as often in one script as in the other, so a task that does not say which is left out.
            if tag and (tag.language != "srp" or "_" in code):
                return LanguageTask(name, family, tag, variant)
    return None


@functools.cache
def list_language_tasks() -> list[LanguageTask]:
    found = filter(None, map(identify_task, sorted(index_harness_tasks())))
    return sorted(found, key=lambda task: FAMILIES.index(task.family))


def read_language(word: str) -> LanguageTag:
    """Read a user's code. It may lack its script even where only the harness knows the language."""
    if find_language_tag(word) is None:
        for task in list_language_tasks():
            if task.tag.language == word.strip().lower():
                return task.tag
    return parse_language_tag(word)


def select_tasks(tag: LanguageTag) -> list[LanguageTask]:
    """Return a language's suite, in the order of the families."""
    own = [task for task in list_language_tasks() if (task.tag.language, task.tag.script) == (tag.language, tag.script)]
    by_source: dict[str, list[LanguageTask]] = {}
    for family in FAMILIES:
        if tasks := [task for task in own if task.family is family]:
            # The country that was asked for, or else the standard language, or else all countries.
            regional = [task for task in tasks if tag.country and task.variant == tag.country[:4].lower()]
            standard = [task for task in tasks if not task.variant]
            by_source.setdefault(family.source or family.name, regional or standard or tasks)
    return [task for tasks in by_source.values() for task in tasks]


def list_near_languages(tag: LanguageTag) -> list[str]:
    """Return the other scripts and close relatives of a language that have tasks, as --language takes them."""
    near = get_neighbours(tag.language)
    found = {str(task.tag) for task in list_language_tasks() if task.tag.language in near}
    return sorted(found - {str(tag)})
