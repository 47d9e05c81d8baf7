"""Chat client that retries until there is a reply, and tells a bad request from a server's outage.

A request fails only if the server answers others. Otherwise an outage would turn the whole corpus into rejections, and
so would a wrong setting. Where no other reply shows that, a trivial question with the same settings does.

HTTP 429 and a failed connection cost no retries: the request waits, following Retry-After. HTTP 5xx, a broken
connection or reply, and --request-timeout cost one each, and time in the server's queue does not count. HTTP 400, 413
and 422 reject a request as `too_long`, or else as `refused`. A server that has never replied gets 10 seconds of errors
in place of --patience. A frozen one is noticed only after twice --request-timeout.
"""

import asyncio
import random
import re
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from llm_foundry.shared.serving import protocol
from llm_foundry.shared.serving.dialects import Dialect, suggest_extra_body
from llm_foundry.shared.serving.options import KEY_VARIABLE, ServerOptions
from llm_foundry.shared.serving.protocol import ChatReply, ChatRequest, ServerError, ServerUnreachable
from llm_foundry.shared.serving.transport import Transport
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.logs import log, redact

FAILED = "failed"
"""The only reason for a rejection that a later retry can fix."""
# In JSON mode, some servers refuse a prompt without that word.
PROBE_MESSAGES = [{"role": "user", "content": "Reply with the word OK, as JSON if you must."}]

MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.25, 10.0
FIRST_CONTACT_SECONDS = 10.0  # a server that was never reached is more likely a typing error than an outage
_SECONDS_BETWEEN_WARNINGS = 30
_BAD_REQUEST = (400, 413, 422)
_TOO_LONG = re.compile(r"context.(length|size|window)|too long|longer than|allowed length|max.model.len", re.IGNORECASE)


class RequestFailed(Exception):
    """This request gets no reply, though others do. `reason` names the rejection."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(redact(message))
        self.reason = reason


class ChatClient:
    """Sends chat requests over a transport, at most `concurrency` at once, and counts requests and tokens."""

    def __init__(self, transport: Transport, options: ServerOptions, context: int | None) -> None:
        self.transport, self.options, self.context = transport, options, context
        self.dialect, self.concurrency = transport.dialect, options.concurrency or transport.concurrency
        self.slots = asyncio.Semaphore(self.concurrency)
        self.counts: Counter[str] = Counter()
        self._last_reply: float | None = None
        self._last_accepted = 0.0  # when the newest request that has a reply was sent
        self._outages = 0
        self._probe_lock = asyncio.Lock()
        self._replied = asyncio.Condition()
        self._queue = _QueueProgress(options.request_timeout)
        self._next_warning = 0.0

    async def complete(self, request: ChatRequest) -> ChatReply:
        """Return the reply. Raises `RequestFailed`, or `FoundryError` if the run cannot go on."""
        failures, started, patience = 0, time.monotonic(), self.options.patience
        while True:
            try:
                async with self.slots:
                    return await self._send_with_backoff(request)
            except ServerError as error:
                failures += 1
                if error.status in _BAD_REQUEST:
                    reason = "too_long" if error.status == 413 or _TOO_LONG.search(str(error)) else "refused"
                    # Some providers also tell of a spent budget or an expired key with this status.
                    if (reason == "refused" or self._last_reply is None) and await self._wait_for_health(request):
                        continue
                    self._warn(f"A request is rejected as {reason}. {error}")
                    raise RequestFailed(reason, str(error)) from None
                if failures > self.options.retries:
                    if not await self._wait_for_health(request):
                        self._warn(f"A request failed {failures} time(s), and is rejected. {error}")
                        raise RequestFailed(FAILED, str(error)) from None
                    failures = 0
                elif time.monotonic() - max(started, self._last_reply or 0) > patience:
                    await self._wait_for_health(request)  # or a frozen server would get each retry's --request-timeout
                self._warn(f"A request is sent again. {error}")
                await asyncio.sleep(min(error.retry_after or _backoff_seconds(failures - 1), patience))

    async def _send_with_backoff(self, request: ChatRequest) -> ChatReply:
        """Send, and wait out a busy or absent server. The caller's slot stays taken, which eases the load."""
        started, attempts = time.monotonic(), count()
        while True:
            try:
                return await self._send(request)
            except ServerError as error:
                if error.status != 429 and not isinstance(error, ServerUnreachable):
                    raise
                self._outages += isinstance(error, ServerUnreachable)
                self._give_up_if_silent(started, error)
                self._warn(f"Waiting for the server. {error}")
                if error.retry_after:
                    await asyncio.sleep(min(error.retry_after, self.options.patience) * random.uniform(1, 1.2))
                    continue
                with suppress(TimeoutError):  # each reply frees a slot, and wakes one waiting request
                    async with asyncio.timeout(_backoff_seconds(next(attempts))), self._replied:
                        await self._replied.wait()

    async def _wait_for_health(self, request: ChatRequest) -> bool:
        """Wait for a reply to a request that is sent from now on. Tell whether the server seemed down meanwhile."""
        started, outages = time.monotonic(), self._outages
        # Some chat templates refuse any system prompt.
        system = [turn | {"content": "Be brief."} for turn in request.messages[:1] if turn["role"] == "system"]
        async with self._probe_lock:
            attempt = 0
            while self._last_accepted < started:
                try:
                    await self._send_with_backoff(replace(request, messages=system + PROBE_MESSAGES))
                except ServerError as error:
                    if error.status in _BAD_REQUEST and self._last_reply is None:
                        message = f"{self.transport.name} refuses even a trivial request. {error}"
                        raise UserError(message + suggest_extra_body(message, request.sampling.extra_body)) from None
                    self._give_up_if_silent(started, error)
                    self._warn(f"Waiting for the server. {error}")
                    await asyncio.sleep(_backoff_seconds(attempt))
                    attempt += 1
            self._outages += attempt > 0
        return self._outages > outages

    def _give_up_if_silent(self, since: float, error: ServerError) -> None:
        silence = time.monotonic() - max(since, self._last_reply or 0)
        if self._last_reply is None and error.status != 429 and silence > FIRST_CONTACT_SECONDS:
            raise FoundryError(f"{self.transport.name} gives no reply. {error}")
        if silence > self.options.patience:
            raise FoundryError(
                f"{self.transport.name} has given no reply for {silence:.0f} seconds (--patience). {error} "
                "The same command continues the work."
            )

    async def _send(self, request: ChatRequest) -> ChatReply:
        await self.transport.wait_until_ready()
        dialect, ticket, sent = self.dialect, next(self._queue.tickets), time.monotonic()
        self.counts["requests"] += 1
        try:
            response = await self._send_with_timeout(protocol.build_request_body(request, dialect), ticket)
        except ServerError as error:
            if error.status in _BAD_REQUEST and self._change_dialect(dialect, str(error)):
                return await self._send(request)
            self._raise_if_misconfigured(error)
            raise
        reply = protocol.parse_reply(response, request, dialect, self.context)
        self._last_reply, self._last_accepted = time.monotonic(), max(self._last_accepted, sent)
        self._queue.record_reply(ticket)
        self.counts.update(replies=1, prompt_tokens=reply.prompt_tokens, completion_tokens=reply.completion_tokens)
        async with self._replied:
            self._replied.notify()
        return reply

    async def _send_with_timeout(self, body: dict[str, Any], ticket: int) -> object:
        """A request may be in the server's queue for long, so its time runs only once the older ones have ended."""
        limit, started = self.options.request_timeout, time.monotonic()
        sending = asyncio.ensure_future(self.transport.send(body))
        try:
            while (left := max(started, self._queue.get_last_reply_before(ticket)) + limit - time.monotonic()) > 0:
                if (await asyncio.wait([sending], timeout=left))[0]:
                    return sending.result()
            raise ServerError(f"No reply came in {limit:g} seconds (--request-timeout).")
        finally:
            if not sending.cancel() and not sending.cancelled():
                sending.exception()  # or asyncio would print it, if the run is ending

    def _change_dialect(self, refused: Dialect, refusal: str) -> bool:
        """Learn from a refusal, unless the server has taken these fields before. Tell whether to send again."""
        if self._last_reply is None and self.dialect == refused:
            self.dialect = refused.adapt_to(refusal)
            if self.dialect.family == "openai" != refused.family:
                log.warning(f"Going on without --top-k, --repetition-penalty and --thinking. {refusal}")
        return self.dialect != refused

    def _raise_if_misconfigured(self, error: ServerError) -> None:
        if error.status in (401, 402) or (error.status == 403 and self._last_reply is None):
            raise UserError(f"{self.transport.name} refuses the key in ${KEY_VARIABLE}, or its absence. {error}")
        # Later, these can come from a proxy whose server is restarting.
        if (error.status in (404, 405) or 300 <= error.status < 400) and self._last_reply is None:
            raise UserError(f"{self.transport.name} answers: {error} (Check --model, and that the URL ends in /v1.)")

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning(message)


def _backoff_seconds(attempt: int) -> float:
    return min(MIN_BACKOFF_SECONDS * 2.0 ** min(attempt, 20), MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)


class _QueueProgress:
    """When the server last answered a request that was sent before a given one, to a hundredth of `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.tickets = count()
        self._step = seconds / 100
        self._replies: deque[tuple[int, float]] = deque(maxlen=101)  # both tickets and times rise

    def record_reply(self, ticket: int) -> None:
        while self._replies and self._replies[-1][0] > ticket:
            self._replies.pop()
        if not self._replies or time.monotonic() - self._replies[-1][1] > self._step:
            self._replies.append((ticket, time.monotonic()))

    def get_last_reply_before(self, ticket: int) -> float:
        return next((moment for earlier, moment in reversed(self._replies) if earlier < ticket), 0.0)
