"""A cache for Trafilatura's XPath searches for unwanted elements.

A quarter of its time goes into testing each element's tag and attributes against long conditions, and the same few
combinations recur all over a page. The searches find what they did before.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lxml.etree import XPath
from trafilatura import xpaths

from llm_foundry.shared.utils.requirements import require_attributes

_NAMESPACES = {"re": "http://exslt.org/regular-expressions"}
_CACHE_SIZE = 50_000  # combinations, for each search
_LITERAL = re.compile(r"'[^']*'|\"[^\"]*\"")
# What a condition on an element's own tag and attributes is made of, once its literals are taken out.
_OWN_ONLY = re.compile(r"(self::\w+|@[\w-]+|and|or|not|contains|starts-with|translate|re:test|[\s(),|=])+")
_TAGS = re.compile(r"\s*self::\w+(\s+or\s+self::\w+)*\s*")


def _split_predicates(path: str) -> list[str]:
    """Return the predicates of `.//*[A][B]…`: none for another shape, or for one that counts positions."""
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


class _CachedXPath:
    def __init__(self, own: list[str], others: list[str]) -> None:
        self._tags = re.findall(r"self::(\w+)", own[0]) if _TAGS.fullmatch(own[0]) else ["*"]
        self._attributes = sorted(set(re.findall(r"@([\w-]+)", _LITERAL.sub("", " ".join(own)))))
        self._own, self._others = _compile_test(own), _compile_test(others) if others else None
        self._cache: dict[tuple[str | None, ...], bool] = {}

    def __call__(self, tree: Any) -> list[Any]:
        found, cache, attributes = [], self._cache, frozenset(self._attributes)
        if len(cache) > _CACHE_SIZE:
            cache.clear()
        for element in tree.iterdescendants(*self._tags):
            key = (element.tag, *[pair for pair in element.items() if pair[0] in attributes])
            if (matches := cache.get(key)) is None:
                matches = cache[key] = self._own(element)
            if matches and (self._others is None or self._others(element)):
                found.append(element)
        return found


def _compile_test(conditions: list[str]) -> Any:
    predicates = "".join(f"[{condition}]" for condition in conditions)
    return XPath(f"boolean(self::*{predicates})", namespaces=_NAMESPACES)


def _with_cache(search: Any) -> Any:
    conditions = _split_predicates(search.path) if isinstance(search, XPath) else []
    own = [condition for condition in conditions if _OWN_ONLY.fullmatch(_LITERAL.sub("", condition))]
    return _CachedXPath(own, [condition for condition in conditions if condition not in own]) if own else search


@functools.cache
def build_replacements() -> list[tuple[list[Any], list[Any], list[Any]]]:
    """Return each of Trafilatura's lists of what to remove, with its own searches and with ours."""
    require_attributes(xpaths, "OVERALL_DISCARD_XPATH", "PRECISION_DISCARD_XPATH", "TEASER_DISCARD_XPATH")
    lists = (value for name, value in vars(xpaths).items() if re.search("DISCARD|PRUNE|REMOVE", name))
    return [(each, each.copy(), list(map(_with_cache, each))) for each in lists if isinstance(each, list)]


@contextmanager
def use_cached_xpaths() -> Iterator[None]:
    """Put our searches into Trafilatura's lists for one block, so that its other callers get the stock ones."""
    try:
        for target, _, cached in build_replacements():
            target[:] = cached
        yield
    finally:
        for target, stock, _ in build_replacements():
            target[:] = stock
