"""A check of what a gym language's files still lack, compared with the English ones."""

import re
from collections.abc import Iterator
from typing import Any

from llm_foundry.alignment.gym.constraints import CONSTRAINTS
from llm_foundry.alignment.gym.languages import GymLanguage, load_language

_SAME_LENGTH = ("dates.months", "dates.weekdays", "numbers.grouping", "words.columns", "prose.fixed_answers")
_MIN_ENTRIES = {
    "words.nouns": 30,
    "words.people.rows": 20,
    "words.things.rows": 4,
    "words.cities": 4,
    "words.places": 10,
}
_MIN_ENTRIES |= {"words.common": 30, "prose.placeholders": 4, "email.files": 3, "topics": 1, "prose.languages": 1}
_PRINTED_SLOT = re.compile(r"(?<!\{)\{(\w+)(?:\.\w+|:and)?\}")


def find_missing_translations(language: GymLanguage) -> list[str]:
    english = load_language("eng_Latn")
    has_case = language.data.get("writing", {}).get("has_case", True)
    needless = {name.partition(":")[2] for name, kind in CONSTRAINTS.items() if kind.needs_case and not has_case}
    wanted = english.data | {
        "constraints": {name: value for name, value in english["constraints"].items() if name not in needless},
        "topics": dict.fromkeys(language.data.get("topics", {}), next(iter(english["topics"].values()))),
    }
    return list(_compare(wanted, language.data, ""))


def _compare(wanted: Any, found: Any, path: str) -> Iterator[str]:
    if found is None:
        yield f"{path} is missing"
    elif isinstance(wanted, dict) != isinstance(found, dict):
        yield f"{path} must have the form that it has in English"
    elif path in _MIN_ENTRIES and len(found) < _MIN_ENTRIES[path]:
        yield f"{path} needs at least {_MIN_ENTRIES[path]} entries"
    elif path in _SAME_LENGTH and len(found) != len(wanted):
        yield f"{path} needs {len(wanted)} entries"
    elif isinstance(wanted, dict):
        for key in wanted if path != "prose.languages" else ():
            yield from _compare(wanted[key], found.get(key), f"{path}.{key}".lstrip("."))
    elif isinstance(first := wanted[0] if isinstance(wanted, list) and wanted else wanted, str):
        for wording in found if isinstance(found, list) else [found]:
            if lost := set(_PRINTED_SLOT.findall(first)) - set(_PRINTED_SLOT.findall(str(wording))):
                yield f"{path} does not show {{{min(lost)}}}"
