"""One task's share of the blocks, on datatrove's inference runner.

The runner reads ahead and keeps many records in flight, across the ends of blocks and files. Three of its parts are
replaced. Its client ends the run at the first HTTP 500. Its servers are not started again. And its checkpoints go by
id, and break when the number of tasks changes.
"""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from datatrove.data import Document
from datatrove.pipeline.inference.run_inference import InferenceConfig, InferenceRunner

from llm_foundry.shared.executors.batch import quiet_datatrove
from llm_foundry.shared.inputs.options import InputOptions
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.scheduler.job_files import UNFINISHED
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.serving.client import Client
from llm_foundry.shared.serving.markers import Markers
from llm_foundry.shared.serving.options import Sampling
from llm_foundry.shared.serving.protocol import Messages, Reply, Request
from llm_foundry.shared.serving.served_model import Served
from llm_foundry.shared.stages.output_dir import WORK, OutputDir, WorkItem
from llm_foundry.shared.utils.errors import FoundryError, StoppedEarly, make_error
from llm_foundry.shared.utils.files import allow_open_files, digest, write_json
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.seeds import derive_seed
from llm_foundry.synthetic.runner.journal import BLOCKS, Block, Journal
from llm_foundry.synthetic.runner.lengths import Ruler
from llm_foundry.synthetic.runner.prescan import usable_records
from llm_foundry.synthetic.runner.workflow import Model, Workflow

SPEEDS = f"{BLOCKS}/speeds"  # a file for each run of a task
FINISHING_SECONDS = 60  # for the requests in flight at a stop; Slurm's signal comes 90 seconds before the end
_SECONDS_BETWEEN_NOTES = 10
_RECORDS_READ_AT_ONCE = 32


@dataclass(frozen=True)
class Share:
    number: int
    blocks: list[tuple[WorkItem[Unit], list[Block]]]

    @property
    def records(self) -> int:
        return sum(len(block.positions) for _, blocks in self.blocks for block in blocks)


@dataclass(frozen=True)
class Generation:
    """The work of a task, in a form that pickles."""

    workflow: Workflow
    served: Served
    sampling: Sampling
    reading: InputOptions
    keep_rejected: str
    retry: int

    def do(self, share: Share, folder: OutputDir, advance: Callable[[float], None]) -> None:
        with StopRequest() as stop, quiet_datatrove():
            self.workflow.prepare()
            asyncio.run(_Runner(self, share, folder.root).run_until(stop, advance))

    def as_array_task(self, share: Share, folder: OutputDir, advance: Callable[[float], None]) -> dict[str, Any]:
        try:
            self.do(share, folder, advance)
        except StoppedEarly as stopped:
            raise make_error(str(stopped), UNFINISHED) from None
        return {}


class _Runner(InferenceRunner):
    def __init__(self, generation: Generation, share: Share, root: Path) -> None:
        self.generation, self.share, self.root = generation, share, root
        served = generation.served
        log_name = f"logs/server_{share.number:05d}.log"
        self.transport = served.transport(OutputDir(root).reserve(log_name))
        self.client = Client(self.transport, served.options, served.context)
        self.ruler, self.markers = Ruler(served.tokenizer), Markers(served.tokenizer)
        concurrency = served.options.concurrency or self.transport.concurrency
        at_once = generation.workflow.records_at_once(concurrency)
        allow_open_files(concurrency + at_once)
        self.slots, self.admission = asyncio.Semaphore(concurrency), asyncio.Lock()
        self.journals: set[Journal] = set()
        self.paid_units: set[str] = set()
        self.records_done, self.stopping = 0, False
        self.first_error: Exception | None = None
        config = InferenceConfig("custom", served.options.model, max_concurrent_documents=at_once)
        super().__init__(self._do_record, config, output_writer=nullcontext())

    def _init_server(self, rank: int) -> Any:
        return nullcontext(self.transport)

    async def _async_data_gen(self, documents: Iterator[Document]) -> AsyncIterator[Document]:
        """The stock one goes to its thread for each record, which caps the rate once the event loop is busy."""
        batches = iter(lambda: list(islice(documents, _RECORDS_READ_AT_ONCE)), [])
        async for batch in super()._async_data_gen(batches):
            for document in batch:
                yield document

    async def run_until(self, stop: StopRequest, advance: Callable[[float], None]) -> None:
        async with self.transport:
            running = asyncio.create_task(self.run_async(self._documents()))
            noting = asyncio.create_task(self._note_speed())
            reason = None
            try:
                while not (running.done() or self.first_error or (reason := stop.reason(0))):
                    advance(self.records_done / self.share.records)
                    await asyncio.wait([running], timeout=0.25)
                if reason:
                    log.info(f"Stopping for {reason}, once the requests in flight are answered.")
                    self.stopping = True
                    await asyncio.wait([running], timeout=FINISHING_SECONDS if self.client.counts["requests"] else 0)
                if self.first_error:
                    raise self.first_error
                if running.done():
                    running.result()
            finally:
                for task in (running, noting):
                    task.cancel()
                await asyncio.wait([running, noting])
                for journal in list(self.journals):
                    journal.close()
        if reason and self.records_done < self.share.records:
            stop.confirm()
            raise StoppedEarly(f"Stopped for {reason}. The replies are saved, and the same command continues.")

    async def _note_speed(self) -> None:
        """Keep this run's figures on disk, where a kill loses only the last seconds of them."""
        await self.transport.ready()
        path, started = self.root / SPEEDS / f"{uuid.uuid4().hex}.json", time.monotonic()
        while True:
            try:
                await asyncio.sleep(_SECONDS_BETWEEN_NOTES)
            finally:
                with suppress(OSError):  # the journal reports a full disk
                    write_json(path, {"seconds": time.monotonic() - started, **self.client.counts})

    def _documents(self) -> Iterator[Document]:
        """This runs in a thread."""
        generation = self.generation
        for item, blocks in self.share.blocks:
            records, passed = usable_records(item.unit, generation.reading, generation.workflow), 0
            for block in blocks:
                if block.is_done(self.root, generation.retry):  # a requeued task gets its whole share again
                    self.records_done += len(block.positions)
                    continue
                self.journals.add(journal := Journal(self.root, block))
                missing = {position for position in block.positions if not journal.has(position)}
                self.records_done += len(block.positions) - len(missing)
                if not missing:
                    self._seal(journal)
                    continue
                ahead = islice(records, block.positions.start - passed, block.positions.stop - passed)
                for position in block.positions:
                    if (record := next(ahead, None)) is None:
                        raise FoundryError(f"{item.unit.parts[0].source.location} has changed since it was checked.")
                    if self.stopping:
                        return
                    if position in missing:
                        yield Document("", record.id, metadata={"work": (item, journal, position, record)})
                passed = block.positions.stop

    async def _do_record(self, document: Document, _generate: object) -> None:
        """datatrove would raise one error and leave the others for asyncio to print, with any key that they quote."""
        try:
            await self._run_workflow(*document.metadata.pop("work"))
        except Exception as error:
            self.first_error, self.stopping = self.first_error or error, True

    async def _run_workflow(self, item: WorkItem[Unit], journal: Journal, position: int, record: Record) -> None:
        # A record may have many requests. It begins only when those of earlier records are all at the server.
        async with self.admission, self.slots:
            if self.stopping:
                return
        totals = Counter(prompt_tokens=0, completion_tokens=0)
        outcomes = await self.generation.workflow(record, self._model_for(item, journal, position, record, totals))
        journal.add_outcomes(position, outcomes, totals)
        self.records_done += 1
        if journal.is_full:
            await asyncio.to_thread(self._seal, journal)

    def _model_for(
        self, item: WorkItem[Unit], journal: Journal, position: int, record: Record, totals: Counter[str]
    ) -> Model:
        sampling, served = self.generation.sampling, self.generation.served

        async def ask(
            messages: Messages, key: str, *, stop: list[str] | None = None, schema: dict[str, Any] | None = None
        ) -> Reply:
            # 53 bits, which every reader of JSON keeps.
            seed = derive_seed(sampling.seed, item.name, position, record.id, key) >> 10
            name = digest([position, key, messages, stop])
            if (reply := journal.reply(name)) is None:
                typed = self.markers.as_text(messages, is_trace=self.generation.workflow.runs_code)
                request = Request(typed, replace(sampling, seed=seed), stop, schema)
                reply = await self.client.ask(request, self.slots)
                self._mark_as_paid(item)
                journal.add_reply(name, reply)
            totals.update(prompt_tokens=reply.prompt_tokens, completion_tokens=reply.completion_tokens)
            return reply

        return Model(served.options.model, ask, self.ruler, served.context and served.context - sampling.max_new_tokens)

    def _mark_as_paid(self, item: WorkItem[Unit]) -> None:
        """From its first reply on, a unit is work that only --overwrite discards."""
        if item.name not in self.paid_units:
            self.paid_units.add(item.name)
            with (folder := OutputDir(self.root)).create(f"{WORK}/paid/{item.name}"):
                pass
            folder.mark_done(f"paid-{item.name}", item.key, {})

    def _seal(self, journal: Journal) -> None:
        self.journals.remove(journal)
        with closing(journal):
            journal.seal(self.generation.keep_rejected, self.generation.retry)
