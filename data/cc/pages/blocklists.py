"""Block lists: the forms in which they are published, and one spelling for their entries and for pages' URLs.

An entry is a domain, which stands for its subdomains too, or a domain with a path, which stands for all below that.

Capitals, a port, a final dot, `www.` and Punycode make no difference. The forms are:

- domains, IP addresses and URLs, as in UT1's lists
- wildcards, which include the domain itself: `*.example.org`, `.example.org`, `*.xxx`
- a hosts file: `0.0.0.0 example.org example.net`
- an ad blocker's `||example.org^`, also with `$all`, `$document` or `$important`
- dnsmasq's `address=/example.org/0.0.0.0` and `local=/example.org/`
- comments after `#` or `!`, and a heading above the first entry

Any other line is an error: other patterns, networks, routes such as `/#/forum`, and an ad blocker's exceptions.
"""

import ipaddress
import re
from pathlib import Path
from urllib.parse import unquote

from tldextract import TLDExtract

from llm_foundry.shared.inputs.units import read_lines
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.urls import split_host

OFFLINE_SUFFIXES = TLDExtract(cache_dir=None, suffix_list_urls=())
_LONGEST_HOST, _LONGEST_PATH = 253, 2048
_DOMAIN = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z][a-z0-9-]{1,62}")
_COMMENT = re.compile(r"^(?:[#!]|// |\[adblock).*|\s[#!].*|#(?![@?$%]*#|!?/)(?<![#@?$%]#).*", re.IGNORECASE)
_OUTER_WILDCARD = re.compile(r"^(?:\*://)?\*?\.|(?<=://)\*\.|^\*://|(?<=/)\*$")
# Patterns, networks such as 10.0.0.0/8, an ad blocker's options and rules that hide a part of a page, and routes such
# as /#/forum, which no server sees.
_NO_PLAIN_NAME = re.compile(r"[\s*^|]|^[\d.]+\.0/\d\d?$|\$[a-z~]|#")
# Other options limit a rule to some requests, such as a third party's.
_ADBLOCK = re.compile(r"\|\|([^^$|]+)\^?\|?(?:\$(?:(?:all|doc|document|important),?)+)?")
_DNSMASQ = re.compile(r"(?:address|local|server)=/(.+)/(?:0\.0\.0\.0|127\.0\.0\.1|::)?#?")
_HOSTS_FILE = re.compile(r"(?:0|[\d.]{7,15}|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*(?:%\w+)?)\s+(.+)")


def split_url(url: str) -> tuple[str, str]:
    """Return the host, as DNS spells it, and the path with its query, unescaped. Both are in lower case."""
    host, path = split_host(url)
    return host, unquote(path).lower()


def normalize_url(url: str) -> str:
    """Return a domain or a URL as an entry."""
    host, path = split_url(url)
    if host.startswith("www.") and OFFLINE_SUFFIXES(host[4:], include_psl_private_domains=True).domain:
        host = host[4:]  # but www.gov.uk is one site, and gov.uk is thousands
    return host + path.rstrip("/")


def list_domains(host: str) -> list[str]:
    """Return the entries that would block a host, the shortest first."""
    labels = host[-_LONGEST_HOST - 1 :].split(".")
    return [".".join(labels[-count:]) for count in range(1, len(labels) + 1)] if host else []


def list_prefixes(path: str) -> list[str]:
    """Return the paths of the entries that would block a path. So /ann blocks /ann/1 and /ann?page=1, and not /anna."""
    ends = [match.start() for match in re.finditer(r"[/?&;]|\Z", path[: _LONGEST_PATH + 1])]
    return [path[:end] for end in ends if end]


def read_blocklist(path: Path) -> list[str]:
    """Read a list of domains and URLs, a hosts file, or the rules of an ad blocker or of dnsmasq."""
    entries: set[str] = set()
    for number, line in read_lines(path):
        text, place = _COMMENT.sub("", line.strip(" \t\ufeff")).strip(" \t\xa0,;\"'"), f"{path}, line {number}"
        if not text:
            continue
        if not entries and not re.search(r"\w[.。]\w|^[.*|]|::", text):
            log.warning(f"{place}: {text[:80]!r} is no domain, and is taken for a heading.")
            continue
        for name in _list_names(text):
            if (entry := _parse_entry(name)) is None:
                raise UserError(f"{place}: {text[:80]!r} is not a domain or a URL, such as example.com.")
            if name.isalpha():
                log.warning(f"{place}: {name!r} blocks every site under .{name}.")
            entries.add(entry)
    if not entries:
        log.warning(f"{path} lists nothing to block.")
    return sorted(entries)


def _list_names(text: str) -> list[str]:
    if match := _HOSTS_FILE.fullmatch(text):  # which also has lines for localhost and the like
        names = match[1].partition("#")[0].split()
        return [name for name in names if not re.fullmatch(r"local(host)?|broadcasthost|ip6-\w+", name)]
    if match := _DNSMASQ.fullmatch(text):
        return match[1].split("/")
    return [match[1] if (match := _ADBLOCK.fullmatch(text)) else text]


def _parse_entry(name: str) -> str | None:
    """Return a name as an entry, or None if no page's URL could match it."""
    name = _OUTER_WILDCARD.sub("", name)
    if _NO_PLAIN_NAME.search(name):
        return None
    entry = normalize_url(f"[{name}]" if ":" in name and _is_ip_address(name) else name)
    host = entry.partition("/")[0]
    is_domain = _DOMAIN.fullmatch(host) and ("." in host or OFFLINE_SUFFIXES(host).suffix)
    fits = len(host) <= _LONGEST_HOST and len(entry) - len(host) <= _LONGEST_PATH
    return entry if fits and (is_domain or _is_ip_address(host)) else None


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
