"""Rows of Polygl0t/llm-foundry's gym, which list their checks in `verifier_id_list` with arguments in `kwargs`.

Each id is one check, as there. Answers are read by this gym's rules, so a reply that only contains the right text,
among other guesses, does not pass.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any

import regex

from llm_foundry.alignment.gym.constraints import CONSTRAINTS, parse_constraint
from llm_foundry.alignment.gym.constraints.base import Constraint
from llm_foundry.alignment.gym.constraints.framing import RepeatRequest
from llm_foundry.alignment.gym.constraints.keywords import ResponseLanguage
from llm_foundry.alignment.gym.constraints.layout import FixedAnswer
from llm_foundry.alignment.gym.parsing.json_values import extract_json, parse_json
from llm_foundry.alignment.gym.parsing.prose import require_prose
from llm_foundry.alignment.gym.parsing.replies import GymReply
from llm_foundry.alignment.gym.tasks.instructions.instructions import MIN_WORDS
from llm_foundry.alignment.gym.tasks.tools.tool_call import JSON_TYPES
from llm_foundry.alignment.gym.tasks.word_lists.more_frequent_word import FrequencyChoice
from llm_foundry.alignment.gym.verifiers.base import Verifier
from llm_foundry.alignment.gym.verifiers.items import Items
from llm_foundry.alignment.gym.verifiers.number import BankAnswer, Number
from llm_foundry.shared.answers.numbers import PLAIN_NUMBER
from llm_foundry.shared.answers.numeric import extract_number
from llm_foundry.shared.answers.text import compile_phrases, fold, split_words
from llm_foundry.shared.utils.config import convert
from llm_foundry.shared.utils.errors import suggest

IDS, KWARGS = "verifier_id_list", "kwargs"
LANGUAGE = "por_Latn"  # of all that project's prompts
THINKING = "reasoning:thinking_format"
_RENAMED = {f"change_case:portuguese_{case}": f"change_case:english_{case}" for case in ("capital", "lowercase")}
_TYPES = JSON_TYPES | {"array": (list,), "object": (dict,)}
_LIST_ITEM = regex.compile(r"(?m)\b\d++\. ([^\d\n]+?)(?= \d++\. |$)")

Check = Callable[[GymReply], bool]


@dataclass(frozen=True)
class ListedChecks(Verifier):
    """Verifier with a check for each id of a row."""

    checks: list[tuple[str, Check | Constraint]]

    @classmethod
    def of(cls, listed: list[tuple[str, dict[str, Any]]]) -> "ListedChecks":
        if not (checks := [(name, _build_check(name, arguments)) for name, arguments in listed if name != THINKING]):
            raise ValueError("it lists no check of the reply")
        return cls(checks)

    def check(self, reply: GymReply) -> dict[str, bool]:
        constraints = [each for _, each in self.checks if isinstance(each, Constraint)]
        if constraints and not any(isinstance(each, FixedAnswer) for each in constraints):
            own = fold(reply.text).replace(fold(reply.prompt), "")
            for request in (each.prompt_to_repeat for each in constraints if isinstance(each, RepeatRequest)):
                own = own.replace(fold(request), "")
            is_any_language = any(isinstance(each, ResponseLanguage) for each in constraints)  # that check tells
            require_prose(own.replace("\\n", " "), reply.prompt, None if is_any_language else reply.language, MIN_WORDS)
        results: dict[str, bool] = {}
        for name, each in self.checks:
            passed = (
                each.is_met(reply.text, reply.language, reply.soft) if isinstance(each, Constraint) else each(reply)
            )
            results[name + "'" * sum(earlier.startswith(name) for earlier in results)] = passed
        return results


def is_listed(row: Mapping[str, Any]) -> bool:
    return not row.get("verifier") and row.get(IDS) is not None


def read_listed(row: Mapping[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Return each id with its arguments. Those may be JSON text, and a table fills them up with nulls."""
    names, arguments = _to_list(row[IDS]), _to_list(row.get(KWARGS) or [])
    arguments = [json.loads(each) if isinstance(each, str) else each or {} for each in arguments]
    if len(names) != len(arguments) or not all(isinstance(each, dict) for each in arguments):
        raise ValueError(f"'{KWARGS}' must have one object for each of its {len(names)} id(s)")
    pairs = zip(map(str, names), arguments, strict=True)
    return [(name, {key: value for key, value in own.items() if value is not None}) for name, own in pairs]


def name_family(row: Mapping[str, Any]) -> str:
    """Return what a report lists the row under, in place of a task."""
    name = next(name for name, _ in read_listed(row) if name != THINKING)
    return "instructions" if _RENAMED.get(name, name) in CONSTRAINTS else name.partition(":")[0]


def _to_list(value: Any) -> list[Any]:
    value = json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    return value if isinstance(value, list) else [value]


def _build_check(name: str, arguments: dict[str, Any]) -> Check | Constraint:
    if (own := _RENAMED.get(name, name)) in CONSTRAINTS:
        return parse_constraint(arguments | {"name": own})
    if name not in _CHECKS:
        raise ValueError(f"there is no verifier '{name}'. {suggest(name, [*_CHECKS, *CONSTRAINTS])}".strip(". "))
    function, kinds = _CHECKS[name]
    if missing := kinds.keys() - arguments.keys():
        raise ValueError(f"{name} lacks its argument '{min(missing)}'")
    return partial(function, *(convert(arguments[key], kind, f"{name}: {key}") for key, kind in kinds.items()))


def _passes(verifier: Verifier, reply: GymReply) -> bool:
    return all(verifier.check(reply).values())


def _is_maths_answer(answer: str | int | float, reply: GymReply) -> bool:
    """A quotient is stored with all of a float's digits, and is right to two decimals and within 1%."""
    if regex.fullmatch(r"-?\d+\.\d{5,}|-?[\d.]+e-\d\d?", text := str(answer).strip()):
        right = Fraction(Decimal(text))
        return abs(extract_number(reply, False, "")[0] - right) <= min(Fraction(1, 100), abs(right) / 100)
    return _passes(Number(text) if PLAIN_NUMBER.fullmatch(text) else BankAnswer(text, "any"), reply)


def _has_needles(values: dict[str, list[str]], reply: GymReply) -> bool:
    needles = [needle for own in values.values() for needle in own]
    return _passes(Items(needles, "integers" if all(map(str.isdigit, needles)) else "uuids", ordered=False), reply)


def _read_word_list(reply: GymReply, expected: list[str]) -> tuple[Counter[str], list[str]]:
    """Return the counts of the prompt's numbered list, and the words of it that the reply gives as its answer."""
    counts, question = Counter(_LIST_ITEM.findall(prompt := fold(reply.prompt))), _LIST_ITEM.sub("", prompt)
    # A reply may repeat the question's words, such as "lista", without meaning them.
    options = compile_phrases(sorted(counts.keys() - {*split_words(question)} | {*map(fold, expected)}))
    return counts, reply.extract_answer(lambda said: sorted({*options.findall(said)}) or None, lines=True)


def _names_ranked_words(expected: list[str], reply: GymReply) -> bool:
    """Words that are tied with the expected ones serve as well."""
    counts, named = _read_word_list(reply, expected)
    return sorted(counts[word] for word in named) == sorted(counts[fold(word)] for word in expected)


def _names_word(expected: str, reply: GymReply) -> bool:
    return _read_word_list(reply, [expected])[1] == [fold(expected)]


def _names_winner(first: str, second: str, winner: str, reply: GymReply) -> bool:
    return _passes(FrequencyChoice.among(winner, [first, second]), reply)


def _read_object(reply: GymReply) -> dict[str, Any]:
    return extract_json(reply.text) or {}


def _has_field(name: str, expected: str | bool | int | float, reply: GymReply) -> bool:
    found = _read_object(reply)
    return name in found and fold(str(found[name])).strip() == fold(str(expected)).strip()


def _read_call(reply: GymReply) -> dict[str, Any]:
    """Return the reply's one call, if it has a name and arguments."""
    tagged = regex.findall(r"(?s)<tool_call>(.*?)</tool_call>", reply.text)
    call = parse_json(tagged[0]) if len(tagged) == 1 else None
    return call if isinstance(call, dict) and "name" in call and isinstance(call.get("arguments"), dict) else {}


def _has_argument_types(types: dict[str, str], reply: GymReply) -> bool:
    if not (call := _read_call(reply)) or not call["arguments"].keys() >= types.keys():
        return False
    return all(type(call["arguments"][key]) in _TYPES[kind] for key, kind in types.items() if kind in _TYPES)


def _has_arguments(keys: list[str], reply: GymReply) -> bool:
    return _has_argument_types(dict.fromkeys(keys, "any"), reply)


def _has_call(is_wanted: bool, reply: GymReply) -> bool:
    return bool(_read_call(reply)) if is_wanted else "<tool_call>" not in reply.text


def _declines(min_words: int, reply: GymReply) -> bool:
    if "<tool_call>" in reply.text:
        return False
    require_prose(reply.text, reply.prompt, reply.language, max(min_words, 1))
    return True


# Each id's function, and the arguments that it takes before the reply.
_NEEDLES = (_has_needles, {"expected_values": dict[str, list[str]]})
_CHECKS: dict[str, tuple[Callable[..., bool], dict[str, Any]]] = {
    "math:answer_check": (_is_maths_answer, {"expected_answer": str | int | float}),
    "haystack:needle_single_number": _NEEDLES,
    "haystack:needle_multi_number_same_key": _NEEDLES,
    "haystack:needle_multi_number_diff_keys": _NEEDLES,
    "haystack:needle_uuid": _NEEDLES,
    "long_context:common_words": (_names_ranked_words, {"expected_words": list[str]}),
    "long_context:rare_words": (_names_ranked_words, {"expected_words": list[str]}),
    "long_context:count_word": (lambda count, reply: _passes(Number.of(count), reply), {"expected_count": int}),
    "long_context:word_at_position": (_names_word, {"expected_word": str}),
    "long_context:frequency_comparison": (_names_winner, {"word_a": str, "word_b": str, "expected_winner": str}),
    "email:json_format": (lambda reply: reply.text.startswith("```") and isinstance(parse_json(reply.text), dict), {}),
    "email:schema_keys": (lambda keys, reply: _read_object(reply).keys() == {*keys}, {"required_keys": list[str]}),
    "email:field_value": (_has_field, {"field_name": str, "expected_value": str | bool | int | float}),
    "tool_call:format": (_has_call, {"expect_call": bool}),
    "tool_call:name": (lambda name, reply: _read_call(reply).get("name") == name, {"expected_name": str}),
    "tool_call:args_keys": (_has_arguments, {"required_arg_keys": list[str]}),
    "tool_call:args_types": (_has_argument_types, {"expected_arg_types": dict[str, str]}),
    "tool_call:refusal": (_declines, {"min_refusal_words": int}),
}
