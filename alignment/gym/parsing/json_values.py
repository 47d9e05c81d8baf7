"""Parsing the JSON in a reply."""

import json
from typing import Any, NoReturn

import regex

_FENCED = regex.compile(r"```(?:json)?(.*)```", regex.DOTALL | regex.IGNORECASE)
_MAX_DEPTH = 50


def parse_json(text: str) -> Any:
    """Return the object or array that a whole text is, perhaps in a code fence, or else None."""
    text = text.strip()
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    try:
        value = json.loads(text, object_pairs_hook=_refuse_duplicate_keys, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return None
    # Python's own limit on depth varies with the caller's stack, and a score must not.
    return value if isinstance(value, dict | list) and not _is_deeper_than(value, _MAX_DEPTH) else None


def extract_json(text: str) -> Any:
    """Return the one object amid a text's prose. Two of them give None."""
    return parse_json(text[text.find("{") : text.rfind("}") + 1]) if "{" in text else None


def _refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError("a key that comes twice is two guesses")
    return values


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _is_deeper_than(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper_than(child, depth - 1) for child in children)
