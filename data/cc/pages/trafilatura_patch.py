"""Trafilatura's searches for unwanted elements, with their verdicts remembered.

A quarter of its time goes into testing each element's tag and attributes against long conditions, and the same few
combinations recur all over a page. The searches find what they did before.
"""

import functools
import re
from typing import Any

from lxml.etree import XPath
from trafilatura import xpaths

_NAMESPACES = {"re": "http://exslt.org/regular-expressions"}
_REMEMBERED = 50_000  # combinations, for each search
_LITERAL = re.compile(r"'[^']*'|\"[^\"]*\"")
# What a condition on an element's own tag and attributes is made of, once its literals are taken out.
_OWN_ONLY = re.compile(r"(self::\w+|@[\w-]+|and|or|not|contains|starts-with|translate|re:test|[\s(),|=])+")
_TAGS = re.compile(r"\s*self::\w+(\s+or\s+self::\w+)*\s*")


def _conditions(path: str) -> list[str]:
    """Return those of `.//*[A][B]…`. Empty for an expression of any other shape, or one that counts positions."""
    path = path.strip()
    blanked = _LITERAL.sub(lambda literal: " " * len(literal[0]), path)
    if not path.startswith(".//*[") or re.search(r"\[\s*\d|position\(|last\(", blanked):
        return []
    conditions, depth, start = [], 0, 0
    for place, char in enumerate(blanked[4:], 4):
        if depth == 0 and char != "[":
            return []
        start = place if depth == 0 else start
        if (depth := depth + (char == "[") - (char == "]")) == 0:
            conditions.append(path[start + 1 : place])
    return conditions


class _Search:
    def __init__(self, own: list[str], others: list[str]) -> None:
        self._tags = re.findall(r"self::(\w+)", own[0]) if _TAGS.fullmatch(own[0]) else ["*"]
        self._attributes = sorted(set(re.findall(r"@([\w-]+)", _LITERAL.sub("", " ".join(own)))))
        self._own, self._others = _holds(own), _holds(others) if others else None
        self._verdicts: dict[tuple[str | None, ...], bool] = {}

    def __call__(self, tree: Any) -> list[Any]:
        found, verdicts, attributes = [], self._verdicts, frozenset(self._attributes)
        if len(verdicts) > _REMEMBERED:
            verdicts.clear()
        for element in tree.iterdescendants(*self._tags):
            key = (element.tag, *[pair for pair in element.items() if pair[0] in attributes])
            if (verdict := verdicts.get(key)) is None:
                verdict = verdicts[key] = self._own(element)
            if verdict and (self._others is None or self._others(element)):
                found.append(element)
        return found


def _holds(conditions: list[str]) -> Any:
    return XPath(
        "boolean(self::*" + "".join(f"[{condition}]" for condition in conditions) + ")", namespaces=_NAMESPACES
    )


def remembering(search: Any) -> Any:
    conditions = _conditions(search.path) if isinstance(search, XPath) else []
    own = [condition for condition in conditions if _OWN_ONLY.fullmatch(_LITERAL.sub("", condition))]
    return _Search(own, [condition for condition in conditions if condition not in own]) if own else search


@functools.cache
def remember_verdicts() -> None:
    """Replace the searches in Trafilatura's own lists of what to remove."""
    for name, listed in vars(xpaths).items():
        if isinstance(listed, list) and re.search("DISCARD|PRUNE|REMOVE", name):
            listed[:] = map(remembering, listed)
