"""The licence that a page declares for itself. In doubt there is none, since a photo's licence is not the text's.

It comes from a `Link` header or `link` tag with rel="license", a `meta` tag such as DC.rights, or the JSON-LD of a page
or an article. Such a link in the body counts only if it is to Creative Commons, stands in a footer, a sidebar or a
licence box, and is not in a caption or beside a word such as "photo", which we know in a few large languages. Two
licences that differ give none.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any
from urllib.parse import urljoin

from requests.utils import parse_header_links

from llm_foundry.data.cc.pages.markup import PageMarkup

_LONGEST, _MOST_LINKS = 500, 200
_CC_URL = re.compile(
    r"creativecommons\.org/licenses/(by(?:-(?:nc|nd|sa))*)(?![\w-])(?:/(\d\.\d)(?:/([a-z]{2}|igo)\b)?)?"
)
_CC_NAME = re.compile(r"^cc[ -](by(?:[ -](?:nc|nd|sa))*)(?:[ -](\d\.\d)(?:[ -]([a-z]{2}|igo))?)?(?: international)?$")
_PUBLIC_DOMAIN = {
    "CC0-1.0": re.compile(r"creativecommons\.org/publicdomain/zero/|^cc0(?:[ -]1\.0)?$"),
    "CC-PDM-1.0": re.compile(r"creativecommons\.org/publicdomain/mark/"),
}
_LICENSE_TAG = re.compile(r"(?:(?:dc|dcterms|dct|cc|og)[.:](?:rights\.)?)?license")
_RIGHTS_TAG = re.compile(r"(?:(?:dc|dcterms|dct)[.:])?rights|copyright")  # mostly a notice, and no licence
_TEXT_TYPE = re.compile(r"(?:Article|Posting|Page|WebSite|Blog|CreativeWork|Report|Recipe|Book|Chapter|Thesis)\b")
# These are matched against the tags, classes and ids around a link.
_SITE_WIDE = re.compile(r"foot|aside|side-?bar|widget|licen[sc]e|copyright")
_CREDIT = re.compile(r"figure|caption|photo|image|gallery|\bmedia-|blockquote")
_MEDIA_WORD = re.compile(r"\b(?:photo|foto|фото|bild(?:er|quelle)?\b|image|imágen|immagin|icon|flickr)|写真|图片|圖片")


def find_license(page: PageMarkup, url: str) -> str | None:
    """Return a Creative Commons licence's SPDX name, or another licence's URL. Two that differ give None."""
    declared = [link["url"] for link in _list_header_links(page) if "license" in link.get("rel", "").lower().split()]
    linked = []
    if page.mentions(b"license", b"/publicdomain/", b"cc by", b"cc-by", b'"cc0'):
        declared += _iter_declared(page)
        links = islice(filter(_is_license, page.iter_elements("a")), _MOST_LINKS)
        linked = [link.get("href", "") for link in links if _is_sites(link)]
    names = {*map(name_license, declared)} - {None} or {*map(name_license, linked)} - {None}
    found = names or {_resolve(each, page, url) for each in declared[:_MOST_LINKS]} - {None}
    return found.pop() if len(found) == 1 else None


def name_license(text: str) -> str | None:
    """Return the SPDX name for the URL or the short name of a Creative Commons licence, such as CC-BY-SA-3.0-DE."""
    text = text[:_LONGEST].strip().lower()
    if match := _CC_URL.search(text) or _CC_NAME.search(text):
        terms = [term for term in ("by", "nc", "nd", "sa") if term in re.split("[ -]", match[1])]
        return "-".join(filter(None, ["cc", *terms, match[2], match[3]])).upper()
    return next((name for name, pattern in _PUBLIC_DOMAIN.items() if pattern.search(text)), None)


def _resolve(link: str, page: PageMarkup, page_url: str) -> str | None:
    with suppress(ValueError):
        base = urljoin(page_url, next((tag.get("href", "") for tag in page.iter_elements("base")), ""))
        if re.fullmatch(r"\S*/\S*", link := link.strip()) and len(url := urljoin(base, link)) <= _LONGEST:
            return url if url.startswith(("http://", "https://")) and url.isprintable() else None
    return None


def _list_header_links(page: PageMarkup) -> list[dict[str, str]]:
    links = (link for value in page.list_headers("link") for link in parse_header_links(value))
    return [link for link in links if "anchor" not in link]  # which would make it another resource's


def _is_license(link: Any) -> bool:
    return "license" in link.get("rel", "").lower().split()


def _iter_declared(page: PageMarkup) -> Iterator[str]:
    yield from (link.get("href", "") for link in page.iter_elements("link") if _is_license(link) and _is_own(link))
    for name, content in page.iter_meta_tags():
        if _LICENSE_TAG.fullmatch(name) or (_RIGHTS_TAG.fullmatch(name) and name_license(content)):
            yield content
    for script in page.iter_elements("script"):
        if "ld+json" in script.get("type", "").lower() and '"license"' in (script.text or ""):
            with suppress(ValueError, RecursionError):
                yield from _iter_json_ld(json.loads(script.text, strict=False))


def _iter_json_ld(node: Any) -> Iterator[str]:
    """Yield the licences of the texts at the top level. Nested nodes are images, citations and the like."""
    if isinstance(node, list):
        for each in node:
            yield from _iter_json_ld(each)
    elif isinstance(node, dict):
        yield from _iter_json_ld(node.get("@graph"))
        if _TEXT_TYPE.search(str(node.get("@type"))):
            for each in given if isinstance(given := node.get("license"), list) else [given]:
                if isinstance(value := (each.get("url") or each.get("@id")) if isinstance(each, dict) else each, str):
                    yield value


def _list_around(link: Any) -> list[Any]:
    """Return an element's nearest ancestors. The classes of those further out describe the whole page's layout."""
    return [each for each in islice(link.iterancestors(), 4) if each.tag not in ("body", "html")]


def _describe(elements: list[Any]) -> str:
    return " ".join(f"{each.tag} {each.get('class', '')} {each.get('id', '')}" for each in elements).lower()


def _is_own(link: Any) -> bool:
    """Tell whether nothing marks a link as that of a picture or a quotation. RDFa does so with `about`."""
    around = _list_around(link)
    return not (any(each.get("about") for each in [link, *around[:2]]) or _CREDIT.search(_describe(around)))


def _is_sites(link: Any) -> bool:
    """Tell whether a link in the body stands where a site states its own licence, and not beside words of pictures."""
    if not (_is_own(link) and _SITE_WIDE.search(_describe(_list_around(link)))):
        return False
    return not _MEDIA_WORD.search(" ".join(islice(link.getparent().itertext(), 50)).lower())
