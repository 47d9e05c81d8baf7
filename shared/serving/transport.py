"""What carries a request to a model, and the HTTP form of that."""

import json
import urllib.request
from typing import Any, Protocol, Self
from urllib.parse import urlsplit

import aiohttp

from llm_foundry.shared.serving.options import is_loopback
from llm_foundry.shared.serving.protocol import Dialect, ServerFault, Unreachable
from llm_foundry.shared.utils.errors import first_line

_CONNECTING_SECONDS = 60
_LONGEST_MESSAGE = 600


class Transport(Protocol):
    name: str
    """For messages, such as "The server at http://node7:8000/v1"."""
    dialect: Dialect
    """The one to try first."""
    concurrency: int
    """What keeps it busy."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *_: object) -> None: ...

    async def ready(self) -> None:
        """Wait until requests can be sent, or raise `FoundryError`."""

    async def send(self, body: dict[str, Any]) -> Any:
        """Return the response to a request that lacks only its model, or raise `ServerFault`."""


class Endpoint:
    """A server that someone else runs."""

    dialect: Dialect = "vllm"
    concurrency = 500

    def __init__(self, url: str, model: str, key: str | None) -> None:
        self.url, self.model, self.name = url, model, f"The server at {url}"
        self._headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        place = urlsplit(url)
        direct = is_loopback(url) or urllib.request.proxy_bypass(place.netloc)
        self._proxy = None if direct else urllib.request.getproxies().get(place.scheme)

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            headers=self._headers,
            # uvicorn closes an idle connection after five seconds, and a request that meets that moment is lost.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECTING_SECONDS),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def ready(self) -> None:
        """Only a request can tell."""

    async def send(self, body: dict[str, Any]) -> Any:
        return await self.call("POST", "chat/completions", {"model": self.model} | body)

    async def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        try:
            async with self._session.request(
                method, f"{self.url}/{path}", json=body, proxy=self._proxy, allow_redirects=False
            ) as response:
                content = await response.read()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable(first_line(error)) from None
        except (aiohttp.ClientError, OSError) as error:
            raise ServerFault(f"The connection broke: {first_line(error)}") from None
        if response.status != 200:
            wait = response.headers.get("Retry-After", "")
            seconds = float(wait) if wait.replace(".", "", 1).isdecimal() else None
            raise ServerFault(f"HTTP {response.status}: {_message(content)}", response.status, seconds)
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            raise ServerFault(f"The answer is not JSON: {_message(content)}") from None


def _message(content: bytes) -> str:
    """Return the words of an error, from wherever this kind of server puts them."""
    try:
        said = json.loads(content)
    except (ValueError, RecursionError):
        said = content.decode(errors="replace")
    while isinstance(said, dict) and (key := next((k for k in ("error", "message", "detail") if said.get(k)), None)):
        said = said[key]
    return " ".join(str(said).encode(errors="replace").decode().split())[:_LONGEST_MESSAGE]
