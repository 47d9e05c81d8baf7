"""The gym's languages. Each is a folder of TOML files, here or under $LLM_FOUNDRY_GYM_LANGUAGES; no code knows any.

Templates are Python format strings. `{n:day|days}` chooses by a number's plural form and `{who:he|she}` by a word's
gender, `{thing.many}` takes another form of a word, and `{names:and}` joins a list as prose does.

language.toml has the script, numbers, dates and the words by which replies are parsed, and tasks.toml the questions,
where a list holds several wordings. words.toml has the word lists, and instructions.toml the constraints' wordings and
the topics. These settings are no plain wordings:

- `numbers.grouping`: the size of the last group of digits and of the others, as [3, 2] for lakh and crore.
- `numbers.plurals`: a regular expression for each plural class but the last. Russian's are '([0-9]*[02-9])?1' and
  '([0-9]*[02-9])?[2-4]'.
- `numbers.names`: zero to twelve. "dois|duas" gives two forms.
- `numbers.modifiers`, `numbers.bounds`: words that change a number beside them, or make it only a bound.
- `writing.has_case`: if false, the three constraints on letter case are left out.
- `writing.alphabet`: the letters of the string tasks, each a single code point that can stand alone.
- `writing.endings`: those that a keyword or a name may have.
- `replies.labels`, `replies.phrases`: they mark an answer, and prompts ask for the first label.
- `replies.alternatives`, `replies.negations`: words such as "or" and "not", which disqualify an answer.
- `replies.copulas`, `replies.reasons`: verbs between a restated question and its answer, and words that begin an
  explanation after it.
- `words.common`: function words. A reply is prose in the language if at least 3% of its words are among them, and it
  has no more English function words than those.
- `prose.languages`: those in which a reply may be requested. Both the gym and langdetect must know them.
- `topics.*.stems`: the beginnings of words about a topic. List many, since a reply without any earns nothing.
- `tool_use.refusals`: phrases that decline a request. The parts of "kann + nicht" may stand anywhere in one clause.
- `tasks.more_frequent_word.loser`: a regular expression for the "than B" in "A appears more often than B".
"""

import datetime
import functools
import os
import re
import string
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from llm_foundry.shared.utils.config import parse_config, read_text
from llm_foundry.shared.utils.errors import UserError, suggest

FOLDER_VARIABLE = "LLM_FOUNDRY_GYM_LANGUAGES"
FORMAT_VERSION = 1


class MissingTranslation(UserError):
    """A language's files lack something that a task needs."""


@dataclass(frozen=True)
class Word:
    """A word with its forms, of which the first is printed. Its repr is hashed into the split, so keep its names."""

    forms: dict[str, str]

    def __str__(self) -> str:
        return next(iter(self.forms.values()))

    def __getattr__(self, form: str) -> str:
        if form not in self.__dict__.get("forms", ()):
            raise AttributeError(form)
        return self.forms[form]


@dataclass(frozen=True)
class Money:
    """An amount, which prints in the language's currency. Its repr is hashed into the split, so keep its names."""

    cents: int


class GymLanguage(string.Formatter):
    """A language's data, by dotted key, and the formatter of its templates, numbers and dates."""

    def __init__(self, code: str, data: dict[str, Any]) -> None:
        self.code, self.data = code, data

    def __getitem__(self, path: str) -> Any:
        value = self.data
        for key in path.split("."):
            if key not in value:
                raise MissingTranslation(f"The gym's files for {self.code} lack '{path}'.")
            value = value[key]
        return value

    def get_table(self, path: str) -> list[Word]:
        return [Word(dict(zip(self[f"{path}.forms"], row, strict=True))) for row in self[f"{path}.rows"]]

    def get_templates(self, path: str) -> list[str]:
        return found if isinstance(found := self[path], list) else [found]

    def say(self, path: str, /, **slots: Any) -> str:
        """Fill the first wording of a template."""
        return self.fill(self.get_templates(path)[0], slots)

    def fill(self, template: str, slots: dict[str, Any]) -> str:
        try:
            return self.vformat(template, (), slots)
        except (KeyError, AttributeError, IndexError, ValueError) as error:
            raise MissingTranslation(f"The template '{template}' of {self.code} cannot be filled: {error!r}.") from None

    def format_field(self, value: Any, format_spec: str) -> str:
        if "|" in format_spec:
            return format_spec.split("|")[self._get_form_index(value)]
        if format_spec == "and" and len(value) > 1:
            return self.say("writing.and", first=value[:-1], last=value[-1])
        return self.show(value)

    def _get_form_index(self, value: Word | int | Decimal) -> int:
        if isinstance(value, Word):
            return int(self["writing.genders"].index(value.gender))
        rules = self["numbers.plurals"]
        return next((form for form, rule in enumerate(rules) if re.fullmatch(rule, str(value).lstrip("-"))), len(rules))

    def show(self, value: Any) -> str:
        """Write a value as this language does."""
        match value:
            case int() | Decimal():
                return self._format_number(value)
            case Fraction():
                return self._format_number(value.numerator) if value.denominator == 1 else self.localize(str(value))
            case Money(cents):
                return self.say("numbers.money", amount=Decimal(cents).scaleb(-2) if cents % 100 else cents // 100)
            case datetime.date(day=day, month=month, year=year):
                wording = "dates.first_of_month" if day == 1 else "dates.long"
                name = self["dates.months"][month - 1]
                return self.say(wording, day=day, month=name, year=self.localize(str(year)))
            case datetime.time():
                return self.localize(f"{value:%H:%M}")
            case list() | tuple():
                return str(self["writing.comma"]).join(map(self.show, value))
        return str(value)

    def localize(self, text: str) -> str:
        """Replace ASCII digits by the language's own."""
        return text.translate(str.maketrans(string.digits, self["numbers.digits"]))

    def _format_number(self, value: int | Decimal) -> str:
        whole, _, decimals = f"{Decimal(value).copy_abs():f}".partition(".")
        size, later_size = self["numbers.grouping"]
        groups: list[str] = []
        while whole:
            whole, groups, size = whole[:-size], [whole[-size:], *groups], later_size
        text = self["numbers.group"].join(groups) + (self["numbers.decimal"] + decimals if decimals else "")
        return self.localize("-" * (value < 0) + text)


def find_language_folders() -> dict[str, Path]:
    roots = [Path(__file__).parent, *map(Path, filter(None, os.environ.get(FOLDER_VARIABLE, "").split(os.pathsep)))]
    folders = (folder for root in roots for folder in sorted(root.glob("*")))
    return {folder.name: folder for folder in folders if "language" in _list_files(folder)}


def _list_files(folder: Path) -> dict[str, Path]:
    return {path.stem.lower(): path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() == ".toml"}


def load_language(name: str) -> GymLanguage:
    """Load a language by a name such as `por_Latn`, `por`, `pt` or `pt-BR`, in any letter case."""
    return _find(name, os.environ.get(FOLDER_VARIABLE, ""))


@functools.cache
def _find(name: str, _more_folders: str) -> GymLanguage:
    wanted = re.sub(r"_[a-z]{2}$", "", name.strip().lower().replace("-", "_"))
    folders = find_language_folders()
    for code, folder in folders.items():
        files = _list_files(folder)
        if wanted in (code.lower(), code.split("_")[0], _read(files["language"]).get("short_code")):
            data = {key: value for path in files.values() for key, value in _read(path).items()}
            if data.get("format_version") != FORMAT_VERSION:
                raise UserError(f"{files['language']} must say format_version = {FORMAT_VERSION}.")
            return GymLanguage(code, data)
    hint = suggest(name, folders)
    raise UserError(f"The gym has no language '{name}'. {hint} docs/gym-languages.md says how to add one.")


def _read(path: Path) -> dict[str, Any]:
    return parse_config(unicodedata.normalize("NFC", read_text(path)).encode(), ".toml", str(path))
