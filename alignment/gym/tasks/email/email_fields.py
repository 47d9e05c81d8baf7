"""Extract chosen fields of an e-mail as JSON. Injected values must be exact, and the others present.

The checks are that the reply is only JSON, that it has all keys with text in them, and one each for date, address,
phone, attachments and spam. At least the date, the address or the phone must be right.
"""

import datetime
import json
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import regex

from llm_foundry.alignment.gym.languages import GymLanguage, Word
from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.parsing.json_values import extract_json, parse_json
from llm_foundry.alignment.gym.parsing.replies import GymReply
from llm_foundry.alignment.gym.verifiers.base import Verifier
from llm_foundry.alignment.gym.verifiers.dates import find_dates
from llm_foundry.shared.answers.replies import NoAttempt
from llm_foundry.shared.answers.text import fold

Kind = Literal["date", "address", "phone", "attachments", "spam", "subject", "sender", "receiver", "intent", "summary"]
_IDENTIFYING: list[Kind] = ["date", "address", "phone"]
_GUESSABLE: list[Kind] = ["attachments", "spam"]
_FREE: list[Kind] = ["subject", "sender", "receiver", "intent", "summary"]


@dataclass(frozen=True)
class EmailFields(Verifier):
    """Verifier of the extracted JSON object. It holds each field's key, kind and value."""

    short_answer: ClassVar[bool] = False
    fields: list[tuple[str, Kind, str]]

    def __post_init__(self) -> None:
        if not any(kind in _IDENTIFYING for _, kind, _ in self.fields):
            raise ValueError(f"it needs one field of: {', '.join(_IDENTIFYING)}")

    def format_answer(self, language: GymLanguage) -> str:
        values = {key: json.loads(value) if kind in _GUESSABLE else value for key, kind, value in self.fields}
        return json.dumps(values, ensure_ascii=False)

    def check(self, reply: GymReply) -> dict[str, bool]:
        if (found := extract_json(reply.text)) is None:
            raise NoAttempt("it has not one JSON object")
        right = {key: _matches(found.get(key), kind, value, reply.language) for key, kind, value in self.fields}
        present = all(right[key] for key, kind, _ in self.fields if kind in _FREE)
        checks = {"only_json": parse_json(reply.text) == found, "keys": found.keys() == right.keys() and present}
        checks |= {kind: right[key] for key, kind, _ in self.fields if kind not in _FREE}
        # The form and the guessable values could be had without reading the e-mail.
        has_read = any(checks.get(kind) for kind in _IDENTIFYING)
        return checks if has_read else dict.fromkeys(checks, False)


def _matches(found: Any, kind: Kind, value: str, language: GymLanguage) -> bool:
    if kind in _GUESSABLE:
        return json.dumps(found) == value
    if not isinstance(found, str):
        return False
    found = fold(found).strip()
    if kind == "date":
        return find_dates(found, language) == find_dates(value, language)
    if kind == "phone":
        return bool(regex.sub(r"[ ()./+-]", "", found) == regex.sub(r"\D", "", fold(value)))
    return found == value if kind == "address" else sum(map(str.isalpha, found)) > 1


VERIFIER = EmailFields


def generate(draw: Draw) -> Problem:
    rng, language = draw.rng, draw.language
    sender, receiver, third = draw.people(3)
    purpose, sent, spam = rng.choice(language.get_table("email.purposes")), draw.date(), rng.random() < 0.5
    files = rng.sample(language["email.files"], rng.randint(0, 3))
    address, phone = _draw_address(draw, sender), _draw_phone(draw)
    body = [language.fill(purpose.body, {"date": sent + datetime.timedelta(rng.randint(2, 60))})]
    if draw.difficulty >= 3:
        body.append(draw.say("colleague", who=third, address=_draw_address(draw, third), phone=_draw_phone(draw)))
    email = draw.say(
        "email",
        sender=sender,
        address=address,
        receiver=receiver,
        to=_draw_address(draw, receiver),
        date=sent,
        subject=purpose,
        files=files or draw.say("no_files"),
        flag="YES" if spam else "NO",
        body=" ".join(body),
        phone=phone,
    )
    values: dict[Kind, object] = {"date": sent, "address": address, "phone": phone, "attachments": len(files)}
    values |= {"spam": json.dumps(spam), "subject": purpose, "sender": sender, "receiver": receiver}
    values |= {"intent": purpose.intent, "summary": body[0]}
    first = rng.choice(_IDENTIFYING)
    kinds = [first, *rng.sample([kind for kind in values if kind != first], draw.level(1, 2, 4, 6, 9))]
    rng.shuffle(kinds)
    named = language["email.fields"]
    fields = EmailFields([(named[kind][0], kind, str(values[kind])) for kind in kinds])
    return ask(fields, email=email, fields="\n".join(f'- "{named[kind][0]}": {named[kind][1]}' for kind in kinds))


def _draw_address(draw: Draw, person: Word) -> str:
    return f"{person.login}{draw.rng.randint(1, 999)}@example.{draw.rng.choice(['com', 'org', 'net'])}"


def _draw_phone(draw: Draw) -> str:
    number = "".join(draw.rng.choice("0123456789") if sign == "#" else sign for sign in draw.language["email.phone"])
    return draw.language.localize(number)
