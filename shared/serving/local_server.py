"""Transport to a server on this node, which is restarted if it dies or freezes.

It gets a random API key, and up to three restarts in an hour.
"""

import asyncio
import re
import secrets
import time
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from llm_foundry.shared.serving.dialects import Dialect
from llm_foundry.shared.serving.protocol import ServerError
from llm_foundry.shared.serving.supervisor import LOOPBACK, ServerCommand, ServerProcess
from llm_foundry.shared.serving.transport import HttpEndpoint
from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.shared.utils.logs import log

MAX_RESTARTS_PER_HOUR = 3
_POLL_SECONDS = 0.2
_ADVICE = {
    r"out of memory|KV cache|No available memory|Not enough memory": (
        " Try a higher --tensor-parallel, a lower --max-model-len, --quantization fp8 or --kv-cache-dtype fp8."
    ),
    r"trust_remote_code": " If you trust the model's code, give --trust-remote-code.",
}


class LocalServer(HttpEndpoint):
    """An endpoint that runs its own server. A restart loads the weights from disk, so they must not be in training."""

    def __init__(self, command: ServerCommand, concurrency: int, log_path: Path, request_timeout: float) -> None:
        # Other users of the node cannot call it, and we cannot mistake one of their servers for ours.
        self._key = secrets.token_hex(16)
        super().__init__(f"http://{LOOPBACK}", command.served_name, self._key)
        self.name, self.concurrency = f"The {command.backend} server", concurrency
        self.dialect = Dialect(command.backend)
        self._command, self._log_path, self._request_timeout = command, log_path, request_timeout
        self._ready_or_failed = asyncio.Event()
        self._unanswered_since: float | None = None

    async def __aenter__(self) -> Self:
        self._supervision = asyncio.create_task(self._keep_running())
        self._supervision.add_done_callback(lambda _: self._ready_or_failed.set())
        return await super().__aenter__()

    async def __aexit__(self, *_: object) -> None:
        self._supervision.cancel()
        await asyncio.wait([self._supervision])
        await super().__aexit__()

    async def wait_until_ready(self) -> None:
        await self._ready_or_failed.wait()
        if self._supervision.done():
            self._supervision.result()

    async def send(self, body: dict[str, Any]) -> Any:
        self._unanswered_since = self._unanswered_since or time.monotonic()
        try:
            response = await super().send(body)
        except ServerError:
            self._unanswered_since = None
            raise
        self._unanswered_since = None
        return response

    async def _keep_running(self) -> None:
        failures: list[float] = []
        while True:
            log.info(f"Starting {self._command.backend}. Its log is {self._log_path}")
            with closing(ServerProcess(self._command, self._log_path, self._key)) as server:
                try:
                    await self._watch(server)
                except FoundryError as error:
                    advice = "".join(text for pattern, text in _ADVICE.items() if re.search(pattern, str(error)))
                    cause = f"{error}{advice} Its log is {self._log_path}."
            was_ready, lost_port = self._ready_or_failed.is_set(), "already in use" in server.read_log_tail().lower()
            self._ready_or_failed.clear()
            failures = [time.monotonic(), *(moment for moment in failures if time.monotonic() - moment < 3600)]
            if len(failures) > MAX_RESTARTS_PER_HOUR or not (was_ready or lost_port):
                raise FoundryError(f"{cause} The same command continues the work.")
            log.warning(f"{cause} It is started again.")

    async def _watch(self, server: ServerProcess) -> None:
        """Raise `FoundryError` as soon as the server fails."""
        while not await asyncio.to_thread(server.is_ready):
            await asyncio.sleep(_POLL_SECONDS)
        log.info(f"{self.name} is ready at {server.url}, after {time.monotonic() - server.started:.0f} s.")
        self.url, self._unanswered_since = f"{server.url}/v1", None
        self._ready_or_failed.set()
        while not self._unanswered_since or time.monotonic() - self._unanswered_since <= self._request_timeout:
            await asyncio.sleep(_POLL_SECONDS)
            server.check_alive()
        raise server.make_error(f"answered nothing for {self._request_timeout:g} seconds (--request-timeout)")
