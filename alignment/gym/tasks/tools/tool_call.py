"""Call the right one of up to three tools with the right arguments, or decline when none fits, as for half.

A call's format, name, required arguments, types and values are checked, and at least the name and one value must be
right. Declining is one check: the reply makes no call, has 4 words and a phrase of refusal, and shares a word with the
request or the missing tool.
"""

import json
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar

import regex

from llm_foundry.alignment.gym.languages import GymLanguage, Money
from llm_foundry.alignment.gym.making.drawing import Draw, Problem, require
from llm_foundry.alignment.gym.parsing.json_values import extract_json, parse_json
from llm_foundry.alignment.gym.parsing.prose import get_stems, require_prose
from llm_foundry.alignment.gym.parsing.replies import GymReply
from llm_foundry.alignment.gym.verifiers.base import Verifier
from llm_foundry.shared.answers.replies import NoAttempt
from llm_foundry.shared.answers.text import compile_phrases, fold

_TOOLS = {
    "get_weather": {"city": "string", "days": "integer"},
    "book_table": {"name": "string", "people": "integer", "outdoors": "boolean"},
    "set_timer": {"minutes": "integer"},
    "find_trains": {"origin": "string", "destination": "string", "date": "string"},
    "transfer_money": {"recipient": "string", "amount": "number"},
    "define_word": {"word": "string"},
    "set_thermostat": {"degrees": "number"},
    "track_parcel": {"code": "string"},
}
JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
}
_CALL = regex.compile(r"<tool_call>(.*)</tool_call>", regex.DOTALL)
_MIN_REFUSAL_WORDS = 4


@dataclass(frozen=True)
class ToolCallVerifier(Verifier):
    """Verifier of a tool call's form, name and arguments, or of a refusal."""

    short_answer: ClassVar[bool] = False
    about: str
    """The request, and what would serve it. A refusal must share a word with this."""
    name: str | None
    """None where the request must be declined."""
    parameters: list[tuple[str, str, str]]
    """Each one's name, JSON type, and value as JSON."""

    def __post_init__(self) -> None:
        for name, kind, value in self.parameters:
            if type(json.loads(value)) not in JSON_TYPES.get(kind, ()):
                raise ValueError(f"the parameter '{name}' is no {kind}")
        if self.name and not self.parameters:
            raise ValueError("the call has no parameters")

    def get_chance(self) -> float:
        return 0.5  # of always calling, or always declining

    def format_answer(self, language: GymLanguage) -> str:
        call = {"name": self.name, "arguments": {name: json.loads(value) for name, _, value in self.parameters}}
        return f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"

    def check(self, reply: GymReply) -> dict[str, bool]:
        if self.name is None:
            return {"declined": self._declines(reply)}
        tags = reply.text.count("<tool_call>"), reply.text.count("</tool_call>")
        tagged = _CALL.search(reply.text) if tags == (1, 1) else None
        call = extract_json(reply.text)
        if call is None or not isinstance(given := call.get("arguments"), dict):
            raise NoAttempt("it has not one call")
        right = {name: _is_equal(given.get(name), json.loads(value)) for name, _, value in self.parameters}
        checks = {
            "format": tagged is not None and parse_json(tagged[1]) == call and call.keys() == {"name", "arguments"},
            "name": call.get("name") == self.name,
            "required": given.keys() == right.keys(),
            "types": all(type(given.get(name)) in JSON_TYPES[kind] for name, kind, _ in self.parameters),
            "values": all(right.values()),
        }
        # The rest could be copied from the tool's description, without reading the request.
        has_read = checks["name"] and any(right[name] for name, kind, _ in self.parameters if kind != "boolean")
        return checks if has_read else dict.fromkeys(checks, False)

    def _declines(self, reply: GymReply) -> bool:
        language = reply.language
        if regex.search(r"</?tool_call|\{", reply.text):
            return False
        require_prose(reply.text, reply.prompt, language, _MIN_REFUSAL_WORDS)
        text, endings = fold(reply.text), language["writing.endings"]
        # A refusal's parts must share a clause: "No problem, I can" is none.
        refusals = [refusal.split(" + ") for refusal in language["tool_use.refusals"]]
        refuses = any(
            all(compile_phrases([part], endings).search(clause) for part in parts)
            for clause in set(regex.split(r"[,;.!?।\n]", text))
            for parts in refusals
        )
        own = compile_phrases([part for parts in refusals for part in parts], endings).sub("", text)
        return refuses and bool(get_stems(own, language) & get_stems(self.about, language))


def _is_equal(given: Any, wanted: Any) -> bool:
    """Whether the value is the right one. Its type has a check of its own."""
    if isinstance(given, str):
        return fold(given).strip() == fold(str(wanted))
    return bool(given == wanted and isinstance(given, bool) == isinstance(wanted, bool))


VERIFIER = ToolCallVerifier


def generate(draw: Draw) -> Problem:
    language, declines = draw.language, draw.rng.random() < 0.5
    wanted, *others = draw.rng.sample(list(_TOOLS), 4)
    require(len(_TOOLS[wanted]) <= draw.level(2, 3, 3, 3, 3))
    count = draw.level(1, 1, 2, 3, 3)
    offered = others[:count] if declines else [wanted, *others[: count - 1]]
    draw.rng.shuffle(offered)
    values, slots = _draw_values(draw)
    request = language.say(f"tool_use.{wanted}.request", **slots)
    if draw.difficulty == 5:
        request = f"{language.say('tool_use.aside', who=draw.people(1)[0], n=draw.rng.randint(2, 30))} {request}"
    shown = {"tools": "\n".join(_describe_tool(name, language) for name in offered), "request": request}
    about = f"{request} {language[f'tool_use.{wanted}.description']} {wanted.replace('_', ' ')}"
    if declines:
        refusal = language.say(f"tool_use.{wanted}.refusal", **slots)
        return Problem(ToolCallVerifier(about, None, []), shown, solution=refusal)
    parameters = [(name, kind, json.dumps(values[name], ensure_ascii=False)) for name, kind in _TOOLS[wanted].items()]
    return Problem(ToolCallVerifier(about, wanted, parameters), shown)


def _draw_values(draw: Draw) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a value for every parameter, as a call has it and as a request does."""
    rng, (person,), date = draw.rng, draw.people(1), draw.date()
    origin, destination = rng.sample(draw.language["words.cities"], 2)
    cents, degrees, outdoors = rng.randrange(500, 250_000, 5), Decimal(rng.randint(30, 56)) / 2, rng.random() < 0.5
    plain = {"city": origin, "origin": origin, "destination": destination, "word": draw.words(1)[0]}
    plain |= {"days": rng.randint(2, 14), "people": rng.randint(2, 12), "minutes": rng.randint(2, 120)}
    plain |= {"code": f"{rng.choice('ABCDEFGH')}{rng.choice('KLMNPRST')}{rng.randint(100_000, 999_999)}"}
    called = {"name": str(person), "recipient": str(person), "date": str(date), "outdoors": outdoors}
    called |= {"amount": cents / 100, "degrees": float(degrees)}
    said = {"who": person, "date": date, "amount": Money(cents), "degrees": degrees}
    said |= {"place": draw.language.say("tool_use.outdoors" if outdoors else "tool_use.indoors")}
    return plain | called, plain | said


def _describe_tool(name: str, language: GymLanguage) -> str:
    formats = {"date": {"format": "date"}}
    properties = {key: {"type": kind} | formats.get(key, {}) for key, kind in _TOOLS[name].items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    tool = {"name": name, "description": language[f"tool_use.{name}.description"], "parameters": parameters}
    return json.dumps(tool, ensure_ascii=False)
