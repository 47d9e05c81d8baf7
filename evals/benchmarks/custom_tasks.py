"""A user's file as a task. Its columns say which kind.

question, choices and answer   multiple choice, by the likelihood of each choice's text
question and answer            generation, by exact match; or, if the answers are maths, by the final answer
text                           bits per byte
good and bad                   minimal pairs, by the likelihood of each sentence
source and reference           translation, by chrF
instruction                    the share of replies that are in its language, and that end

A benchmark with rows left out would be another benchmark, so any bad row is an error.

Columns have any letter case, and unknown ones are ignored. Choices may be A, option_a or choice1 and so on, or a list
named choices or options, and a row may have fewer than others. An answer is a letter, a choice's text, or its number
from 0 or from 1. A file is refused if two of those readings fit every row and disagree.

Generation ignores letter case and a final full stop. An answer of several lines is refused, and so are unknown columns
that look like choices, so that a quiz is not mistaken for it.

Each sentence of a minimal pair is scored whole, after BOS, without examples, system prompt or chat template. A tie is
wrong. BLiMP's columns (sentence_good, sentence_bad) and MultiBLiMP's (sen, wrong_sen) work too.
"""

import ast
import re
import string
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from llm_foundry.evals.benchmarks.instructions import build_instruction_config
from llm_foundry.evals.benchmarks.kinds import INSTRUCTIONS, MATHS, PAIRS, TEXTS, TRANSLATIONS
from llm_foundry.evals.benchmarks.maths import build_maths_config, read_maths_items
from llm_foundry.evals.benchmarks.rows import BenchmarkRow, find_file_language, read_benchmark_rows
from llm_foundry.evals.benchmarks.translations import build_translation_config
from llm_foundry.shared.inputs.conversations import get_first_question, read_prompt
from llm_foundry.shared.utils.errors import BadChat, UserError

_QUESTION, _CHOICES = ("question", "prompt", "query", "problem"), ("choices", "options", "alternatives")
_PASSAGE = ("passage", "context")
_ANSWER = ("answer", "answerkey", "answer_key", "correct_answer", "correct", "label", "gold", "target")
_SOLUTION = ("solution",)
_GOOD, _BAD = ("good", "sentence_good", "sen"), ("bad", "sentence_bad", "wrong_sen")  # also as in (Multi)BLiMP
_SOURCE, _REFERENCE = ("source", "src"), ("reference", "ref", "translation", "target", "tgt")
_INSTRUCTION = ("instruction", "messages", "conversations", "prompt")
_HEADINGS = (*_QUESTION, "text", *_GOOD, *_SOURCE, "instruction")
_CHOICE_COLUMN = re.compile(r"(?:(?:choice|option|alternative|answer)_?)([a-z]|\d+)|([a-z])")
_COLUMNS = (
    "It needs the columns question, A, B, … (or a list, choices) and answer; or question and answer; or text; or good "
    "and bad; or source and reference; or instruction."
)

Item = dict[str, Any]


def build_task_config(name: str, path: Path, encoding: str, lid_model: str) -> dict[str, Any]:
    """Return the task in the harness's terms. Fields are named and never templated, so their text stays text."""
    import datasets

    rows = _read_rows(path, encoding)
    kind, items = _parse_items(rows, path)
    config: dict[str, Any] = {
        "task": name,
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(items)},
        "output_type": kind,
        "test_split": "test",
        "fewshot_split": "test",  # so that the harness keeps an item out of its own examples
        "doc_to_text": "question",
        "doc_to_target": "answer",
    }
    config |= _build_own_config(kind, items, lid_model)
    named = [item["language"] for item in items] if kind == INSTRUCTIONS else [row.language for row in rows]
    language = find_file_language(named) if kind != TRANSLATIONS else None  # a column could mean either side
    return config | {"metadata": {"version": 1, "kind": kind, "language": language} | config.get("metadata", {})}


def _build_own_config(kind: str, items: list[Item], lid_model: str) -> dict[str, Any]:
    if kind == "multiple_choice":
        return {"doc_to_choice": "choices"}
    if kind == PAIRS:
        config = {"output_type": "multiple_choice", "doc_to_text": "", "doc_to_choice": "choices", "num_fewshot": 0}
        accuracy = {"metric": "acc", "aggregation": "mean", "higher_is_better": True}
        return config | {"target_delimiter": "", "metric_list": [accuracy]}
    if kind == MATHS:
        return {"output_type": "generate_until"} | build_maths_config(items)
    if kind == TRANSLATIONS:
        return build_translation_config(items)
    if kind == INSTRUCTIONS:
        return build_instruction_config(items, lid_model)
    if kind == "generate_until":
        metric = {"metric": "exact_match", "aggregation": "mean", "higher_is_better": True, "ignore_case": True}
        metric["regexes_to_ignore"] = [r"^\s+", r"[\s.]+$"]
        return {"metric_list": [metric], "generation_kwargs": {"until": ["\n"], "max_gen_toks": 32}}
    # No perplexity per word: it overflows on scripts without spaces.
    metrics = [
        {"metric": "bits_per_byte", "aggregation": "bits_per_byte", "higher_is_better": False},
        {"metric": "byte_perplexity", "aggregation": "weighted_perplexity", "higher_is_better": False},
    ]
    return {"doc_to_text": "", "doc_to_target": "text", "num_fewshot": 0, "metric_list": metrics}


def read_items(path: Path, encoding: str) -> tuple[str, list[Item]]:
    """Return the kind of task, which is the harness's output type or one of ours, and the items."""
    return _parse_items(_read_rows(path, encoding), path)


def _read_rows(path: Path, encoding: str) -> list[BenchmarkRow]:
    if not (rows := list(read_benchmark_rows(path, encoding, _HEADINGS, _COLUMNS))):
        raise UserError(f"{path} holds no questions and no text.")
    return rows


def _parse_items(rows: list[BenchmarkRow], path: Path) -> tuple[str, list[Item]]:
    columns = rows[0].fields.keys()
    asks = columns & ({*_QUESTION, *_CHOICES, "answer"} - {"problem"}) or (
        columns & {*_ANSWER} and _has_series(columns)
    )
    if "text" in columns and not asks:
        if bad := next((row for row in rows if not isinstance(row.fields.get("text"), str)), None):
            raise UserError(f"{bad.place} has no text.")
        if not (texts := [{"text": row.fields["text"]} for row in rows if row.fields["text"].strip()]):
            raise UserError(f"{path} holds only empty text.")
        return TEXTS, texts
    if not asks and columns & {*_GOOD} and columns & {*_BAD}:
        return PAIRS, list(map(_parse_pair, rows))
    if not asks and columns & {*_SOURCE} and columns & {*_REFERENCE}:
        sides = {"question": _SOURCE, "answer": _REFERENCE}  # each on one line, since a reply ends with its first
        return TRANSLATIONS, [{key: " ".join(row.text(own).split()) for key, own in sides.items()} for row in rows]
    is_quiz = columns & {*_ANSWER, *_SOLUTION, *_CHOICES} or _has_series(columns)
    if columns & {*_INSTRUCTION} and not is_quiz:
        return INSTRUCTIONS, list(map(_parse_instruction, rows))
    named = _ANSWER if columns & {*_ANSWER} or not columns & {*_SOLUTION} else _SOLUTION
    items: list[Item] = [{"question": _parse_question(row), "answer": row.text(named)} for row in rows]
    choices = [_parse_choices(row) for row in rows]
    if not any(choices):
        if _may_hold_choices(rows[0]) or all(re.fullmatch(r"\(?[A-Ea-e][).]?", item["answer"]) for item in items):
            raise UserError(f"{path} looks like multiple choice, with no choices under a known name. {_COLUMNS}")
        solutions = [
            own.strip() if named is _ANSWER and isinstance(own := row.get(_SOLUTION), str) else "" for row in rows
        ]
        if maths := read_maths_items(items, solutions, [row.place for row in rows]):
            return MATHS, maths
        if long := next((row for row, item in zip(rows, items, strict=True) if "\n" in item["answer"]), None):
            raise UserError(
                f"{long.place} has an answer of several lines, which no reply can equal. Give the answer alone, or "
                "end a worked one with a line such as '#### 12'."
            )
        return "generate_until", items
    for row, own in zip(rows, choices, strict=True):
        if len(own) < 2 or not all(own):
            raise UserError(f"{row.place} has an empty choice, or fewer than two.")
    answers = _parse_answers(rows, choices)
    return "multiple_choice", [
        item | {"choices": own, "answer": answer} for item, own, answer in zip(items, choices, answers, strict=True)
    ]


def _parse_pair(row: BenchmarkRow) -> Item:
    if (good := row.text(_GOOD)) == (bad := row.text(_BAD)):
        raise UserError(f"{row.place}: its good and its bad sentence are the same.")
    return {"choices": [bad, good], "answer": 1}  # the harness gives a tie to the first


def _parse_instruction(row: BenchmarkRow) -> Item:
    try:
        messages = read_prompt(row.fields)["messages"]
    except BadChat as problem:
        raise UserError(f"{row.place}: {problem.args[1]}.") from None
    if not (question := get_first_question(messages).strip()):
        raise UserError(f"{row.place} has no instruction.")
    if (given := row.given_language) and not row.language:
        raise UserError(f"{row.place}: unknown language '{given[:40]}'. Give a code such as por_Latn or pt.")
    if isinstance(passage := row.get(_PASSAGE), str) and passage.strip():
        question = f"{passage.strip()}\n{question}"
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    return {"system": system, "question": question, "language": row.language}


def _has_series(names: Iterable[str]) -> bool:
    """Such as opa and opb, or distractor1 and distractor2."""
    own = {name.strip("().") for name in names}
    return any(name[:-1] + {"a": "b", "1": "2"}[name[-1]] in own for name in own if name.endswith(("a", "1")))


def _may_hold_choices(row: BenchmarkRow) -> bool:
    others = [value for name, value in row.fields.items() if name not in (*_QUESTION, *_PASSAGE, *_ANSWER, *_SOLUTION)]
    return _has_series(row.fields) or any(
        _has_series(map(str.lower, value)) if isinstance(value, dict) else re.fullmatch(r"(?s)\[.+\]", str(value))
        for value in others
    )


def _parse_question(row: BenchmarkRow) -> str:
    return "\n".join(row.text(names) for names in (_PASSAGE, _QUESTION) if names is _QUESTION or row.get(names))


def _parse_choices(row: BenchmarkRow) -> list[str]:
    if (listed := row.get(_CHOICES)) is None:
        named = {found[1] or found[2]: key for key in row.fields if (found := _CHOICE_COLUMN.fullmatch(key))}
        listed = []
        for marks in (string.ascii_lowercase, map(str, range(0 if "0" in named else 1, 100))):
            for mark in marks:
                if mark not in named:
                    break
                listed.append(row.fields[named.pop(mark)])
        if listed and any(mark.isdigit() or mark <= "f" for mark in named):
            raise UserError(f"{row.place}: the choices' columns skip a letter or a number.")
        while listed and (listed[-1] is None or not str(listed[-1]).strip()):  # this row has fewer than others
            listed.pop()
    if isinstance(listed, str):  # a list in a table's cell
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            listed = ast.literal_eval(listed.strip())
    if isinstance(listed, dict):
        texts, labels = listed.get("text"), listed.get("label")
        if isinstance(texts, list) and isinstance(labels, list) and len(texts) == len(set(map(str, labels))):
            listed = {f"{label!s:>3}": text for label, text in zip(labels, texts, strict=False)}  # they may be shuffled
        listed = listed.get("text") or [listed[key] for key in sorted(listed)]
    if not isinstance(listed, list) or any(isinstance(choice, list | dict) for choice in listed):
        raise UserError(f'{row.place}: the choices must be a list such as ["yes", "no"], or a column each.')
    return ["" if choice is None else str(choice).strip() for choice in listed]


def _parse_number(answer: str, first: int) -> int:
    return int(float(answer)) - first if re.fullmatch(r"\d{1,3}(\.0+)?", answer) else -1


def _parse_letter(answer: str, _: list[str]) -> int:
    return ord(found[1]) - ord("a") if (found := re.fullmatch(r"\(?([a-z])[).]?", answer.lower())) else -1


def _match_choice(answer: str, choices: list[str]) -> int:
    folded = [choice.casefold() for choice in choices]
    return choices.index(answer) if answer in choices else [*folded, answer.casefold()].index(answer.casefold())


_ANSWER_FORMATS: dict[str, Callable[[str, list[str]], int]] = {
    "letters": _parse_letter,
    "numbers from 0": lambda answer, _: _parse_number(answer, 0),
    "numbers from 1": lambda answer, _: _parse_number(answer, 1),
    "the choices' own text": _match_choice,
}


def _parse_answers(rows: list[BenchmarkRow], choices: list[list[str]]) -> list[int]:
    """Find the one way to read the answers that fits every row."""
    fitting: dict[str, list[int]] = {name: [] for name in _ANSWER_FORMATS}
    for row, own in zip(rows, choices, strict=True):
        answer, before = row.text(_ANSWER), fitting
        places = {name: _ANSWER_FORMATS[name](answer, own) for name in before}
        if not (fitting := {name: before[name] for name in before if 0 <= places[name] < len(own)}):
            above = "" if row is rows[0] else f" The answers above it are {' or '.join(before)}."
            raise UserError(f"{row.place}: the answer '{answer[:40]}' names none of its {len(own)} choices.{above}")
        for name in fitting:
            fitting[name].append(places[name])
    first, *others = fitting.values()
    if any(other != first for other in others):
        raise UserError(f"{rows[0].place} and on: the answers could be {' or '.join(fitting)}. Write them as letters.")
    return first
