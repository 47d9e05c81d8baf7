"""What a workflow is given for a record, and what it gives back."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.serving.protocol import Messages, Reply
from llm_foundry.synthetic.runner.lengths import Ruler

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    record: Record
    reason: str | None = None
    """For rejecting the record. If it is `failed`, --retry-failed runs the workflow for its source again."""
    beside: dict[str, Record] = field(default_factory=dict)
    """More records, by the name of a folder beside data/."""


class Ask(Protocol):
    def __call__(
        self, messages: Messages, key: str, *, stop: list[str] | None = None, schema: dict[str, Any] | None = None
    ) -> Awaitable[Reply]:
        """Return the reply to one of a record's requests, or raise `RequestFailed`.

        `key` tells it from the record's other requests, and fixes its seed. If the same request was answered before an
        interruption, that reply is returned.
        """


@dataclass(frozen=True)
class Model:
    name: str
    ask: Ask
    ruler: Ruler
    room: int | None
    """The most tokens that a prompt may have, where that is known."""

    def provenance(self, *replies: Reply) -> dict[str, Any]:
        """Return what every record says about its making. The settings and the finish are the last reply's."""
        return {
            "model": self.name,
            "sampling": replies[-1].sampling if replies else None,
            "finish_reason": replies[-1].finish_reason if replies else None,
            "prompt_tokens": sum(reply.prompt_tokens for reply in replies),
            "completion_tokens": sum(reply.completion_tokens for reply in replies),
        }


class Workflow(ABC):
    """It must pickle. Its records are rows as they were read: all their columns are in `fields`."""

    runs_code = False
    """If so, a task of an array needs CPUs and memory beside its server's."""

    def prepare(self) -> None:  # noqa: B027
        """Get ready on the machine that does the work, before a server is started there."""

    def records_at_once(self, concurrency: int) -> int:
        """More than the requests, so that those which wait for a retry leave no place at the server empty."""
        return 2 * concurrency

    @abstractmethod
    def problem(self, record: Record) -> str | None:
        """Say what a record lacks. All records are checked before a server is started."""

    @abstractmethod
    async def __call__(self, record: Record, model: Model) -> list[Outcome]:
        """Return one outcome or more. This runs for many records at once, so it must not block."""


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but an error ends the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
