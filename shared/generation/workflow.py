"""The interface of a workflow: what it is given for a record, and what it returns."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from llm_foundry.shared.generation.chunking import TokenChunker
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.serving.protocol import ChatReply, Messages, TokenPrompt

T = TypeVar("T")


@dataclass(frozen=True)
class WorkflowResult:
    """An output record, kept or rejected."""

    record: Record
    reason: str | None = None
    """For rejecting the record. If it is `failed`, --retry-failed runs the workflow for its source again."""
    beside: dict[str, Record] = field(default_factory=dict)
    """More records, by the name of a folder beside data/."""
    counts: dict[str, int] = field(default_factory=dict)
    """To add to the manifest's counts."""


class RequestKey(NamedTuple):
    """What tells a request from its record's others."""

    name: str
    """Journals store it, so its form must not change."""
    step: int
    """A chunk's or a turn's number."""
    sample: int = 0
    samples: int = 1


class ChatFunction(Protocol):
    """The function through which a workflow calls the model."""

    def __call__(
        self,
        messages: Messages | TokenPrompt,
        key: RequestKey,
        *,
        stop: list[str] | None = None,
        schema: dict[str, Any] | None = None,
    ) -> Awaitable[ChatReply]:
        """Return the reply to one of a record's requests, or raise `RequestFailed`.

        `key` fixes its seed. If the same request was answered before an interruption, that reply is returned.
        """


@dataclass(frozen=True)
class ModelHandle:
    """The model, as the workflow of one record sees it."""

    name: str
    ask: ChatFunction
    chunker: TokenChunker
    max_prompt_tokens: int | None
    """The most tokens that a prompt may have, where that is known."""

    def get_provenance(self, *replies: ChatReply) -> dict[str, Any]:
        """Return what every record says about its making. The settings and the finish are the last reply's."""
        return {
            "model": self.name,
            "sampling": replies[-1].sampling if replies else None,
            "finish_reason": replies[-1].finish_reason if replies else None,
            "prompt_tokens": sum(reply.prompt_tokens for reply in replies),
            "completion_tokens": sum(reply.completion_tokens for reply in replies),
        }


class Workflow(ABC):
    """Turns an input row, with all its columns in `fields`, into results by calling a model. It must pickle."""

    runs_code = False
    """If so, a task of an array needs CPUs and memory beside its server's."""

    def prepare(self) -> None:  # noqa: B027
        """Get ready on the machine that does the work, before a server is started there."""

    def get_max_in_flight(self, concurrency: int) -> int:
        """Return how many records run at once. More than requests, so that a retry's wait leaves no slot empty."""
        return 2 * concurrency

    def get_duplicate_key(self, row: dict[str, Any]) -> str | None:
        """Return what no two rows of the output may share. Only workflows without an input are asked."""
        return None

    @abstractmethod
    def validate(self, record: Record) -> str | None:
        """Return what a record lacks, or None. All records are checked before a server is started."""

    @abstractmethod
    async def __call__(self, record: Record, model: ModelHandle) -> list[WorkflowResult]:
        """Return one outcome or more. This runs for many records at once, so it must not block."""


async def gather_or_cancel(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but an error ends the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
