"""Transports of the chat client: their interface, and the HTTP one."""

import json
import urllib.request
from abc import abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from llm_foundry.shared.serving.dialects import Dialect
from llm_foundry.shared.serving.options import is_loopback
from llm_foundry.shared.serving.protocol import ServerError, ServerUnreachable
from llm_foundry.shared.utils.errors import first_line

_CONNECT_SECONDS = 60
_MAX_MESSAGE_CHARS, _MESSAGE_KEYS = 600, ("error", "message", "detail")


class Transport(AbstractAsyncContextManager[Any]):
    """Carries a request's body to a model, once and without retries."""

    name: str
    """For messages, such as "The server at http://node7:8000/v1"."""
    dialect: Dialect
    """The one to try first."""
    concurrency: int
    """How many requests at once keep it busy."""

    async def wait_until_ready(self) -> None:
        """Wait until requests can be sent, or raise `FoundryError`. Of a remote server, only a request can tell."""

    @abstractmethod
    async def send(self, body: dict[str, Any]) -> Any:
        """Return the response to a request that lacks only its model, or raise `ServerError`."""


class HttpEndpoint(Transport):
    """Transport to an OpenAI-compatible server at a URL."""

    dialect = Dialect("vllm")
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
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def send(self, body: dict[str, Any]) -> Any:
        url = f"{self.url}/chat/completions" if "messages" in body else f"{self.url}/completions"
        body = {"model": self.model} | body
        try:
            async with self._session.post(url, json=body, proxy=self._proxy, allow_redirects=False) as response:
                content = await response.read()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise ServerUnreachable(first_line(error)) from None
        except (aiohttp.ClientError, OSError) as error:
            raise ServerError(f"The connection broke: {first_line(error)}") from None
        if response.status != 200:
            wait = response.headers.get("Retry-After", "")
            seconds = float(wait) if wait.replace(".", "", 1).isdecimal() else None
            raise ServerError(f"HTTP {response.status}: {_extract_error_message(content)}", response.status, seconds)
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            raise ServerError(f"The answer is not JSON: {_extract_error_message(content)}") from None


def _extract_error_message(content: bytes) -> str:
    """Return an error's message, from wherever this kind of server puts it."""
    try:
        message = json.loads(content)
    except (ValueError, RecursionError):
        message = content.decode(errors="replace")
    while isinstance(message, dict) and (inner := next(filter(None, map(message.get, _MESSAGE_KEYS)), None)):
        message = inner
    return " ".join(str(message).encode(errors="replace").decode().split())[:_MAX_MESSAGE_CHARS]
