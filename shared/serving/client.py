"""Asking until there is a reply, and telling whose fault it is when there is none.

A request fails only if the server answers others. Otherwise an outage would turn the whole corpus into rejections, and
so would a wrong setting. Where no other reply shows that, a trivial question with the same settings does.
"""

import asyncio
import random
import re
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import replace
from itertools import count

from llm_foundry.shared.serving.options import KEY_VARIABLE, ServerOptions
from llm_foundry.shared.serving.protocol import (
    Reply,
    Request,
    ServerFault,
    Unreachable,
    dialect_of,
    parse_reply,
    request_body,
)
from llm_foundry.shared.serving.transport import Transport
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.logs import log, redact

FAILED = "failed"
"""The one reason for a rejection that asking again can mend."""
# In JSON mode, some servers refuse a prompt without that word.
TRIAL = [{"role": "user", "content": "Reply with the word OK, as JSON if you must."}]

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 10.0
FIRST_CONTACT_SECONDS = 10.0  # a server that was never reached is more likely a typing error than an outage
_SECONDS_BETWEEN_WARNINGS = 30
_BAD_REQUEST = (400, 413, 422)
_TOO_LONG = re.compile(r"context.(length|size|window)|too long|max.model.len", re.IGNORECASE)


class RequestFailed(Exception):
    """This request gets no reply, though others do."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(redact(message))
        self.reason = reason


class Client:
    def __init__(self, transport: Transport, options: ServerOptions, context: int | None) -> None:
        self.transport, self.options, self.context = transport, options, context
        self.dialect = transport.dialect
        self.counts: Counter[str] = Counter()
        self._last_reply: float | None = None
        self._last_accepted = 0.0  # when the newest request that has a reply was sent
        self._outages = 0
        self._trying = asyncio.Lock()
        self._replied = asyncio.Condition()
        self._line = _Line(options.request_timeout)
        self._next_warning = 0.0

    async def ask(self, request: Request, slots: asyncio.Semaphore) -> Reply:
        """Raises `RequestFailed`, or `FoundryError` if the run cannot go on."""
        failures, started, patience = 0, time.monotonic(), self.options.patience
        while True:
            try:
                async with slots:
                    return await self._when_there_is_room(request)
            except ServerFault as fault:
                failures += 1
                if fault.status in _BAD_REQUEST:
                    reason = "too_long" if fault.status == 413 or _TOO_LONG.search(str(fault)) else "refused"
                    # Some providers also tell of a spent budget or an expired key with this status.
                    if (reason == "refused" or self._last_reply is None) and await self._wait_for_health(request):
                        continue
                    self._warn(f"A request is rejected as {reason}. {fault}")
                    raise RequestFailed(reason, str(fault)) from None
                if failures > self.options.retries:
                    if not await self._wait_for_health(request):
                        self._warn(f"A request failed {failures} time(s), and is rejected. {fault}")
                        raise RequestFailed(FAILED, str(fault)) from None
                    failures = 0
                elif time.monotonic() - max(started, self._last_reply or 0) > patience:
                    await self._wait_for_health(request)  # or a frozen server would get each retry's --request-timeout
                self._warn(f"A request is sent again. {fault}")
                await asyncio.sleep(min(fault.retry_after or _pause(failures - 1), patience))

    async def _when_there_is_room(self, request: Request) -> Reply:
        """Outlast a server that is busy or away. The caller's slot stays taken, which eases the load."""
        started, attempts = time.monotonic(), count()
        while True:
            try:
                return await self._send(request)
            except ServerFault as fault:
                if fault.status != 429 and not isinstance(fault, Unreachable):
                    raise
                self._outages += isinstance(fault, Unreachable)
                self._give_up_if_silent(started, fault)
                self._warn(f"Waiting for the server. {fault}")
                if fault.retry_after:
                    await asyncio.sleep(min(fault.retry_after, self.options.patience) * random.uniform(1, 1.2))
                    continue
                with suppress(TimeoutError):  # each reply frees a place, and wakes one who waits
                    async with asyncio.timeout(_pause(next(attempts))), self._replied:
                        await self._replied.wait()

    async def _wait_for_health(self, request: Request) -> bool:
        """Wait for a reply to a request that is sent from now on. Tell whether the server seemed down meanwhile."""
        started, outages = time.monotonic(), self._outages
        # Some chat templates refuse any system prompt.
        system = [turn | {"content": "Be brief."} for turn in request.messages[:1] if turn["role"] == "system"]
        async with self._trying:
            attempt = 0
            while self._last_accepted < started:
                try:
                    await self._when_there_is_room(replace(request, messages=system + TRIAL))
                except ServerFault as fault:
                    if fault.status in _BAD_REQUEST and self._last_reply is None:
                        raise UserError(f"{self.transport.name} refuses even a trivial request. {fault}") from None
                    self._give_up_if_silent(started, fault)
                    self._warn(f"Waiting for the server. {fault}")
                    await asyncio.sleep(_pause(attempt))
                    attempt += 1
            self._outages += attempt > 0
        return self._outages > outages

    def _give_up_if_silent(self, since: float, fault: ServerFault) -> None:
        silence = time.monotonic() - max(since, self._last_reply or 0)
        if self._last_reply is None and fault.status != 429 and silence > FIRST_CONTACT_SECONDS:
            raise FoundryError(f"{self.transport.name} gives no reply. {fault}")
        if silence > self.options.patience:
            raise FoundryError(
                f"{self.transport.name} has given no reply for {silence:.0f} seconds (--patience). {fault} "
                "The same command continues the work."
            )

    async def _send(self, request: Request) -> Reply:
        await self.transport.ready()
        dialect, ticket, sent = self.dialect, next(self._line.tickets), time.monotonic()
        self.counts["requests"] += 1
        try:
            response = await self._in_time(request, ticket)
        except ServerFault as fault:
            if fault.status in _BAD_REQUEST and dialect == "vllm" and self._change_dialect(str(fault)):
                return await self._send(request)
            self._stop_if_misaddressed(fault)
            raise
        reply = parse_reply(response, request, dialect, self.context)
        self._last_reply, self._last_accepted = time.monotonic(), max(self._last_accepted, sent)
        self._line.served(ticket)
        self.counts.update(replies=1, prompt_tokens=reply.prompt_tokens, completion_tokens=reply.completion_tokens)
        async with self._replied:
            self._replied.notify()
        return reply

    async def _in_time(self, request: Request, ticket: int) -> object:
        """A request may be in the server's queue for long, so its time runs only once the older ones have ended."""
        limit, started = self.options.request_timeout, time.monotonic()
        sending = asyncio.ensure_future(self.transport.send(request_body(request, self.dialect)))
        try:
            while (left := max(started, self._line.last_served_before(ticket)) + limit - time.monotonic()) > 0:
                if (await asyncio.wait([sending], timeout=left))[0]:
                    return sending.result()
            raise ServerFault(f"No reply came in {limit:g} seconds (--request-timeout).")
        finally:
            if not sending.cancel() and not sending.cancelled():
                sending.exception()  # or asyncio would print it, if the run is ending

    def _change_dialect(self, refusal: str) -> bool:
        if self._last_reply is not None and self.dialect == "vllm":  # it has taken those fields before
            return False
        if (dialect := dialect_of(refusal)) and self.dialect == "vllm":
            self.dialect = dialect
            if dialect == "openai":
                log.warning(f"Going on without --top-k, --repetition-penalty and --thinking. {refusal}")
        return dialect is not None

    def _stop_if_misaddressed(self, fault: ServerFault) -> None:
        if fault.status in (401, 402) or (fault.status == 403 and self._last_reply is None):
            raise UserError(f"{self.transport.name} refuses the key in ${KEY_VARIABLE}, or its absence. {fault}")
        # Later, these can come from a proxy whose server is restarting.
        if (fault.status in (404, 405) or 300 <= fault.status < 400) and self._last_reply is None:
            raise UserError(f"{self.transport.name} answers: {fault} (Check --model, and that the URL ends in /v1.)")

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning(message)


def _pause(attempt: int) -> float:
    return min(FIRST_PAUSE_SECONDS * 2.0 ** min(attempt, 20), LONGEST_PAUSE_SECONDS) * random.uniform(0.5, 1)


class _Line:
    """When the server last answered a request that was sent before a given one, to a hundredth of `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.tickets = count()
        self._step = seconds / 100
        self._served: deque[tuple[int, float]] = deque(maxlen=101)  # both tickets and times rise

    def served(self, ticket: int) -> None:
        while self._served and self._served[-1][0] > ticket:
            self._served.pop()
        if not self._served or time.monotonic() - self._served[-1][1] > self._step:
            self._served.append((ticket, time.monotonic()))

    def last_served_before(self, ticket: int) -> float:
        return next((moment for earlier, moment in reversed(self._served) if earlier < ticket), 0.0)
