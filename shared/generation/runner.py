"""The asyncio loop that runs a workflow over one task's blocks.

It reads ahead and keeps many records in flight, across the ends of blocks and files. datatrove's inference runner would
end the run at the first HTTP 500, would not restart a server, and has checkpoints that depend on the number of tasks.

Before a time limit, or on SIGUSR1 or SIGTERM, it starts no more records, and gives those in flight a minute.
"""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from llm_foundry.shared.flags import InputOptions
from llm_foundry.shared.generation.chunking import TokenChunker
from llm_foundry.shared.generation.journal import BLOCKS, Journal, RecordBlock
from llm_foundry.shared.generation.prescan import read_usable_records
from llm_foundry.shared.generation.request_seeds import derive_released_seed, derive_request_seed
from llm_foundry.shared.generation.workflow import ModelHandle, RequestKey, Workflow
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.scheduler.job_logs import UNFINISHED
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.serving.client import ChatClient
from llm_foundry.shared.serving.options import SamplingParams
from llm_foundry.shared.serving.protocol import ChatReply, ChatRequest, Messages, TokenPrompt
from llm_foundry.shared.serving.served_model import ServedModel
from llm_foundry.shared.serving.special_tokens import SpecialTokenEscaper
from llm_foundry.shared.stages.output_dir import WORK, OutputDir, WorkItem
from llm_foundry.shared.utils.errors import FoundryError, StoppedEarly, make_error
from llm_foundry.shared.utils.files import allow_open_files, digest, write_json
from llm_foundry.shared.utils.logs import log

SPEEDS = f"{BLOCKS}/speeds"  # a file for each run of a task
DRAIN_SECONDS = 60  # for the requests in flight at a stop; Slurm's signal comes 90 seconds before the end
_STATS_INTERVAL_SECONDS = 10
_READ_BATCH_SIZE = 32


@dataclass(frozen=True)
class BlockShard:
    """The blocks of one task, by unit."""

    number: int
    blocks: list[tuple[WorkItem[Unit], list[RecordBlock]]]

    @property
    def records(self) -> int:
        return sum(len(block.positions) for _, blocks in self.blocks for block in blocks)


@dataclass(frozen=True)
class GenerationTask:
    """A workflow with its model and settings, in a form that pickles for a job array."""

    workflow: Workflow
    served: ServedModel
    sampling: SamplingParams
    reading: InputOptions
    keep_rejected: str
    retry: int
    has_released_seeds: bool

    def run(self, shard: BlockShard, folder: OutputDir, advance: Callable[[float], None]) -> None:
        async def connect_and_run(stop: StopRequest) -> None:
            async with self.served.connect(OutputDir(folder.root).reserve(log_name)) as client:
                await _Runner(self, shard, folder.root, client).run_until(stop, advance)

        log_name = f"logs/server_{shard.number:05d}.log"
        with StopRequest() as stop:
            self.workflow.prepare()
            asyncio.run(connect_and_run(stop))

    def run_in_array(self, shard: BlockShard, folder: OutputDir, advance: Callable[[float], None]) -> dict[str, Any]:
        try:
            self.run(shard, folder, advance)
        except StoppedEarly as stopped:
            raise make_error(str(stopped), UNFINISHED) from None
        return {}


class _Runner:
    def __init__(self, task: GenerationTask, shard: BlockShard, root: Path, client: ChatClient) -> None:
        self.task, self.shard, self.root, self.client = task, shard, root, client
        self.chunker, self.escaper = TokenChunker(task.served.tokenizer), SpecialTokenEscaper(task.served.tokenizer)
        max_in_flight = task.workflow.get_max_in_flight(client.concurrency)
        allow_open_files(client.concurrency + max_in_flight)
        self.in_flight, self.admission = asyncio.Semaphore(max_in_flight), asyncio.Lock()
        self.reader = ThreadPoolExecutor(1)
        self.unit_hashes = {item.name: digest(item.unit.identity()) for item, _ in shard.blocks}
        self.journals: set[Journal] = set()
        self.started_units: set[str] = set()
        self.records_done, self.stopping = 0, False

    async def run_until(self, stop: StopRequest, advance: Callable[[float], None]) -> None:
        running, saving_stats = asyncio.create_task(self._run_records()), asyncio.create_task(self._save_stats())
        reason = None
        try:
            while not (running.done() or (reason := stop.reason(0))):
                advance(self.records_done / self.shard.records)
                await asyncio.wait([running], timeout=0.25)
            if reason:
                log.info(f"Stopping for {reason}, once the requests in flight are answered.")
                self.stopping = True
                await asyncio.wait([running], timeout=DRAIN_SECONDS if self.client.counts["requests"] else 0)
            if running.done() and (error := running.exception()):
                raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error
        finally:
            running.cancel()
            saving_stats.cancel()
            # Later errors are dropped here. asyncio would print them, with any key that they quote.
            await asyncio.gather(running, saving_stats, return_exceptions=True)
            self.reader.shutdown(wait=False)
            for journal in list(self.journals):
                journal.close()
        if reason and self.records_done < self.shard.records:
            stop.confirm()
            raise StoppedEarly(f"Stopped for {reason}. The replies are saved, and the same command continues.")

    async def _run_records(self) -> None:
        """Run the workflow for each pending record. The first error cancels the others."""
        pending, loop = self._read_pending(), asyncio.get_running_loop()
        async with asyncio.TaskGroup() as group:
            # In batches, since a trip to the thread for each record caps the rate once the event loop is busy.
            while batch := await loop.run_in_executor(self.reader, lambda: list(islice(pending, _READ_BATCH_SIZE))):
                for work in batch:
                    await self.in_flight.acquire()
                    group.create_task(self._run_workflow(*work)).add_done_callback(lambda _: self.in_flight.release())

    async def _save_stats(self) -> None:
        """Keep this run's figures on disk, where a kill loses only the last seconds of them."""
        await self.client.transport.wait_until_ready()
        path, started = self.root / SPEEDS / f"{uuid.uuid4().hex}.json", time.monotonic()
        while True:
            try:
                await asyncio.sleep(_STATS_INTERVAL_SECONDS)
            finally:
                with suppress(OSError):  # the journal reports a full disk
                    write_json(path, {"seconds": time.monotonic() - started, **self.client.counts})

    def _read_pending(self) -> Iterator[tuple[WorkItem[Unit], Journal, int, Record]]:
        """Open the journals, and yield the records that have no result. This runs in the reader's thread."""
        for item, blocks in self.shard.blocks:
            records, consumed = read_usable_records(item.unit, self.task.reading, self.task.workflow), 0
            for block in blocks:
                if block.is_done(self.root, self.task.retry):  # a requeued task gets its whole shard again
                    self.records_done += len(block.positions)
                    continue
                self.journals.add(journal := Journal(self.root, block))
                missing = {position for position in block.positions if not journal.has(position)}
                self.records_done += len(block.positions) - len(missing)
                if not missing:
                    self._seal(journal)
                    continue
                ahead = islice(records, block.positions.start - consumed, block.positions.stop - consumed)
                for position in block.positions:
                    if (record := next(ahead, None)) is None:
                        raise FoundryError(f"{item.unit.parts[0].source.location} has changed since it was checked.")
                    if self.stopping:
                        return
                    if position in missing:
                        yield item, journal, position, record
                consumed = block.positions.stop

    async def _run_workflow(self, item: WorkItem[Unit], journal: Journal, position: int, record: Record) -> None:
        # A record may have many requests. It begins only when those of earlier records are all at the server.
        async with self.admission, self.client.slots:
            if self.stopping:
                return
        sampling, served, totals = self.task.sampling, self.task.served, Counter(prompt_tokens=0, completion_tokens=0)

        async def ask(
            messages: Messages | TokenPrompt,
            key: RequestKey,
            *,
            stop: list[str] | None = None,
            schema: dict[str, Any] | None = None,
        ) -> ChatReply:
            if self.task.has_released_seeds:
                seed = derive_released_seed(sampling.seed, item.name, position, record.id, key.name)
            else:
                number = position * key.samples + key.sample
                seed = derive_request_seed(sampling.seed, self.unit_hashes[item.name], key.step, number)
            name = digest([position, key.name, messages, stop])
            if (reply := journal.get_reply(name)) is None:
                request = ChatRequest([], replace(sampling, seed=seed), stop, schema)
                if isinstance(messages, TokenPrompt):
                    request = replace(request, prompt=messages)
                else:
                    request = replace(request, messages=self.escaper.escape(messages, self.task.workflow.runs_code))
                reply = await self.client.complete(request)
                self._mark_started(item)
                journal.add_reply(name, reply)
            totals.update(prompt_tokens=reply.prompt_tokens, completion_tokens=reply.completion_tokens)
            return reply

        max_prompt_tokens = served.context and served.context - sampling.max_new_tokens
        model = ModelHandle(served.options.model, ask, self.chunker, max_prompt_tokens)
        journal.add_outcomes(position, await self.task.workflow(record, model), totals)
        self.records_done += 1
        if journal.is_full:
            await asyncio.to_thread(self._seal, journal)

    def _mark_started(self, item: WorkItem[Unit]) -> None:
        """From its first reply on, a unit is work that only --overwrite discards."""
        if item.name not in self.started_units:
            self.started_units.add(item.name)
            with (folder := OutputDir(self.root)).create(f"{WORK}/paid/{item.name}"):
                pass
            folder.mark_done(f"paid-{item.name}", item.key, {})

    def _seal(self, journal: Journal) -> None:
        self.journals.remove(journal)
        with closing(journal):
            journal.seal(self.task.keep_rejected, self.task.retry)
