"""A stand-in for a large model server, for synthetic.py."""

import asyncio
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection

from aiohttp import web

# On loopback, but not 127.0.0.1: for that address datatrove uses a client that ends the run at the first failure.
HOST = "127.0.0.2"
_REPLY = {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "word " * 400}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 500, "completion_tokens": 400, "total_tokens": 900},
}


@dataclass(frozen=True)
class SlotServer:
    """A chat server with a fixed number of slots, a fixed time for each reply, and a share of failures."""

    slots: int
    latency: float
    failing_every: int

    @contextmanager
    def running(self) -> Iterator[tuple[str, dict[str, float]]]:
        """Yield the URL, and a table that holds what the server saw once the block has ended."""
        context = multiprocessing.get_context("spawn")
        ours, its = context.Pipe()
        process = context.Process(target=self._run, args=(its,), daemon=True)
        process.start()
        its.close()
        seen: dict[str, float] = {}
        try:
            yield f"http://{HOST}:{ours.recv()}/v1", seen
            ours.send("report")
            seen |= ours.recv()
        finally:
            process.kill()
            process.join()

    def _run(self, pipe: Connection) -> None:
        asyncio.run(self._serve(pipe))

    async def _serve(self, pipe: Connection) -> None:
        slots, served, first, last, free_at = asyncio.Semaphore(self.slots), 0, 0.0, 0.0, [0.0] * self.slots

        async def chat(request: web.Request) -> web.Response:
            nonlocal served, first, last
            await request.json()
            arrived = time.monotonic()
            first = first or arrived
            async with slots:
                # By the slot's own clock, so that this process's delays do not pass for the client's.
                done = max(arrived, free_at.pop(0)) + self.latency
                await asyncio.sleep(done - time.monotonic())
                free_at.append(done)
            served, last = served + 1, time.monotonic()
            if served % self.failing_every == 0:
                return web.json_response({"error": {"message": "Failed on purpose."}}, status=500)
            return web.json_response(_REPLY)

        async def models(_: web.Request) -> web.Response:
            return web.json_response({"data": []})

        app = web.Application()
        app.add_routes([web.post("/v1/chat/completions", chat), web.get("/{_:.*}/models", models)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, HOST, 0, backlog=2048).start()
        pipe.send(runner.addresses[0][1])
        await asyncio.to_thread(pipe.recv)
        pipe.send({"requests": served, "seconds": last - first})
