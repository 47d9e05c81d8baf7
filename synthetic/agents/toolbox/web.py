"""The agent's web tools, which reach public addresses only.

A host's name is resolved once, and the connection goes to an address that was checked. To check a URL and then hand it
to an HTTP library would resolve it twice, perhaps to different addresses, and would miss redirects.
"""

import http.client
import ipaddress
import json
import re
import socket
import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, quote, urlencode, urljoin, urlsplit

SEARCH_URL = "https://lite.duckduckgo.com/lite/"
WIKIPEDIA_URL = "https://{edition}.wikipedia.org/w/api.php"
MAX_BYTES = 8 << 20
_MAX_REDIRECTS = 10
_TIMEOUT_SECONDS = 20
_HEADERS = {"User-Agent": "Mozilla/5.0 (compatible; llm-foundry)"}
_CONNECTIONS: dict[str, Any] = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class WebTools:
    """Searches the web, and reads pages and Wikipedia."""

    def __init__(self, region: str, edition: str) -> None:
        self._region, self._edition = region, edition

    def web_search(self, query: str) -> list[dict[str, str]]:
        page = _parse_html(*fetch(f"{SEARCH_URL}?{urlencode({'q': query, 'kl': self._region})}"))
        results: list[dict[str, str]] = []
        for element in page.select("a.result-link, td.result-snippet"):
            text = " ".join(element.get_text().split())
            if element.name == "a":
                (url, *_) = parse_qs(urlsplit(element["href"]).query).get("uddg", [element["href"]])  # past its counter
                results.append({"title": text, "url": url, "snippet": ""})
            elif results:
                results[-1]["snippet"] = text
        if not results:
            raise LookupError(f"nothing was found for {query!r}")
        return results

    def visit_page(self, url: str) -> str:
        from markdownify import MarkdownConverter

        body, headers = fetch(url)
        if "html" in (kind := headers.get_content_type()):
            page = _parse_html(body, headers)
            for hidden in page(["script", "style"]):
                hidden.decompose()
            return re.sub(r"\n{3,}", "\n\n", MarkdownConverter(heading_style="ATX").convert_soup(page)).strip()
        if not re.search("^text/|json|xml", kind):
            raise ValueError(f"{url} holds {kind}, which is not text")
        return body.decode(headers.get_content_charset("utf-8"), errors="replace")

    def wikipedia(self, query: str) -> str:
        search = {"action": "query", "generator": "search", "gsrsearch": query, "gsrlimit": 1}
        form = {"prop": "extracts", "explaintext": 1, "format": "json", "formatversion": 2}
        body, _ = fetch(f"{WIKIPEDIA_URL.format(edition=self._edition)}?{urlencode(search | form)}")
        if not (pages := json.loads(body).get("query", {}).get("pages")):
            raise LookupError(f"nothing was found for {query!r}")
        return f"# {pages[0]['title']}\n\n{pages[0]['extract']}"


def is_public(address: str) -> bool:
    """Whether this is an IP address on the open internet. A name is none."""
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, ipaddress.IPv6Address):
        if wrapped := ip.ipv4_mapped or ip.sixtofour or (ip in _NAT64 and ipaddress.IPv4Address(ip.packed[-4:])):
            return is_public(str(wrapped))
        if ip.is_site_local:
            return False
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


def fetch(url: str) -> tuple[bytes, http.client.HTTPMessage]:
    for _ in range(_MAX_REDIRECTS + 1):
        parts = urlsplit(url)
        if parts.scheme not in _CONNECTIONS or not parts.hostname:
            raise ValueError(f"{url} is not an http:// or https:// URL")
        kind = _CONNECTIONS[parts.scheme]
        connection = kind(parts.hostname, parts.port or kind.default_port)
        try:
            connection.sock = _connect(connection.host, connection.port)  # so that it opens none of its own
            if parts.scheme == "https":
                tls = ssl.create_default_context()
                connection.sock = tls.wrap_socket(connection.sock, server_hostname=connection.host)
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            connection.request("GET", quote(target, safe="%/?&=+:;,@!$'()*"), headers=_HEADERS)
            response = connection.getresponse()
            if 300 <= response.status < 400 and (location := response.getheader("Location")):
                url = urljoin(url, location)
                continue
            if response.status != 200:
                raise OSError(f"{url} answered {response.status} {response.reason}")
            if len(body := response.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"{url} is larger than {MAX_BYTES >> 20} MiB")
            return body, response.headers
        finally:
            connection.close()
    raise OSError(f"{url} redirects too often")


def _connect(host: str, port: int) -> socket.socket:
    addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if not all(map(is_public, addresses)):
        raise PermissionError(f"{host} is not a public address")
    for address in addresses[:-1]:
        with suppress(OSError):
            return socket.create_connection((address, port), _TIMEOUT_SECONDS)
    return socket.create_connection((addresses[-1], port), _TIMEOUT_SECONDS)


def _parse_html(body: bytes, headers: http.client.HTTPMessage) -> Any:
    from bs4 import BeautifulSoup

    return BeautifulSoup(body, "html.parser", from_encoding=headers.get_content_charset())
