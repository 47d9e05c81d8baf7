"""A date or a time of day, in any way that the row's language writes it."""

import datetime
import functools
from collections.abc import Callable
from dataclasses import dataclass

import regex

from llm_foundry.alignment.gym.languages import Language
from llm_foundry.alignment.gym.parsing.numbers import respell
from llm_foundry.alignment.gym.parsing.replies import Reply, Unclear, new_one
from llm_foundry.alignment.gym.parsing.text import LETTER, any_of, fold
from llm_foundry.alignment.gym.verifiers.base import Verifier

Moment = tuple[int, ...]


@dataclass(frozen=True)
class Date(Verifier):
    answer: str
    """Such as 2024-05-03."""

    def __post_init__(self) -> None:
        datetime.date.fromisoformat(self.answer)

    def written(self, language: Language) -> str:
        return language.show(datetime.date.fromisoformat(self.answer))

    def checks(self, reply: Reply) -> dict[str, bool]:
        return {"answer": _stated(reply, dates_in) == datetime.date.fromisoformat(self.answer).timetuple()[:3]}


@dataclass(frozen=True)
class Time(Verifier):
    answer: str
    """Such as 14:05."""

    def __post_init__(self) -> None:
        datetime.time.fromisoformat(self.answer)

    def written(self, language: Language) -> str:
        return language.show(datetime.time.fromisoformat(self.answer))

    def checks(self, reply: Reply) -> dict[str, bool]:
        time = datetime.time.fromisoformat(self.answer)
        return {"answer": _stated(reply, _times_in) == (time.hour, time.minute)}


def _stated(reply: Reply, find: Callable[[str, Language], list[Moment]]) -> Moment:
    def read(statement: str) -> Moment | None:
        if not (found := find(" ".join(respell(statement).split()), reply.language)):
            return None
        reply.refuse_hedges(statement)
        if len(set(found)) > 1 and not regex.search(
            r"[=:]\D|" + any_of(reply.language["replies.copulas"]).pattern, statement
        ):
            raise Unclear("it lists several answers")
        return new_one(found, lambda: find(fold(reply.prompt), reply.language))

    return reply.answer(read)


def dates_in(text: str, language: Language) -> list[Moment]:
    """Return each date of a folded text as year, month and day."""
    pattern, months = _date_pattern(language)
    return [(int(m["y"]), months.get(m["m"]) or int(m["m"]), int(m["d"])) for m in pattern.finditer(text)]


@functools.cache
def _date_pattern(language: Language) -> tuple[regex.Pattern[str], dict[str, int]]:
    months = {fold(name): number for number, name in enumerate(language["dates.months"], 1)}
    months |= {name[:3]: number for name, number in months.items() if sum(m[:3] == name[:3] for m in months) == 1}
    parts = {"d": r"(?P<d>\d\d?)", "m": r"(?P<m>\d\d?)", "y": r"(?P<y>\d{4})"}
    day, name = rf"{parts['d']}(?:{LETTER}{{1,3}}|[.°])?", rf"(?P<m>{'|'.join(map(regex.escape, months))}){LETTER}*+\.?"
    gap = rf"(?:,? |(?<=\d\.))(?:{LETTER}{{1,3}} )?"  # with "de" or "of"
    forms = [
        "-".join(parts[part] for part in "ymd"),
        r"(?:[/-]|\. ?)".join(parts[part] for part in language["dates.order"]),
        day + gap + name + gap + parts["y"],
        name + gap + day + gap + parts["y"],
        rf"{parts['y']} {LETTER}{{1,9}} {day}{gap}{name}(?!,? \d)",  # as in Bengali: "of the year 2024, 3 May"
    ]
    return regex.compile(rf"(?<![\w/-])(?:{'|'.join(forms)})(?!\d|[/-]\d)"), months


def _times_in(text: str, language: Language) -> list[Moment]:
    hours = "|".join(regex.escape(fold(word)) for word in language["dates.hour_words"])
    joint = regex.escape(fold(language["writing.and_word"]))
    pattern = rf"(?<![\d:.-])(\d\d?)(?:[:.](?=\d\d)| ?(?:{hours}) ?(?:{joint} )?)(\d\d?)(?::00)?(?!\d|[:.]\d)"
    times: list[Moment] = []
    for match in regex.finditer(pattern, text):
        hour = int(match[1])
        near = f"{text[max(match.start() - 8, 0) : match.start()]} {text[match.end() : match.end() + 16]}"
        for half, first_hour in (("before_noon", 0), ("after_noon", 12), ("at_night", 12 * (6 <= hour < 12))):
            if 1 <= hour <= 12 and any_of(language[f"dates.{half}"]).search(near):
                hour = hour % 12 + first_hour
                break
        times.append((hour, int(match[2])))
    return times
