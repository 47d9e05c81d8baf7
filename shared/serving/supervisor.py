"""A server of our own: started on a free port, watched, started again if it dies, and never left behind."""

import asyncio
import os
import re
import secrets
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from llm_foundry.shared.models.vllm_env import NO_TELEMETRY
from llm_foundry.shared.serving.commands import HOST, Launch
from llm_foundry.shared.serving.protocol import Dialect, ServerFault
from llm_foundry.shared.serving.transport import Endpoint
from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.ports import find_free_port

STARTING_SECONDS = 3600  # loading a large model from a busy file system, and compiling it
MOST_RESTARTS_IN_AN_HOUR = 3
_POLL_SECONDS, _ENDING_SECONDS, _LOG_TAIL_BYTES = 0.2, 15, 64 << 10

# The guard reads a pipe that only this process writes to, so it also notices a SIGKILL.
_GUARDED = f"""
exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill -TERM 0; sleep {_ENDING_SECONDS}; kill -KILL 0) &
exec "$@" 3<&-
"""
_QUIET = NO_TELEMETRY | {"PYTHONUNBUFFERED": "1"}
_ERROR_LINE = re.compile(r"\w(Error|Exception)\b: .|\berror: ")
_ADVICE = {
    r"out of memory|KV cache|No available memory": (
        "Try a higher --tensor-parallel, a lower --max-model-len, --quantization fp8 or --kv-cache-dtype fp8."
    ),
    r"trust_remote_code": "If you trust the model's code, give --trust-remote-code.",
}


class OwnServer:
    def __init__(self, launch: Launch, log_path: Path, longest_silence: float) -> None:
        self.launch, self.log_path, self.longest_silence = launch, log_path, longest_silence
        self.name, self.concurrency = f"The {launch.backend} server", launch.concurrency
        self.dialect: Dialect = "vllm" if launch.backend == "vllm" else "transformers"
        # Other users of the node cannot call it, and we cannot mistake one of their servers for ours.
        self._key = secrets.token_hex(16)
        self._endpoint = Endpoint("http://" + HOST, launch.served_name, self._key)
        self._settled = asyncio.Event()
        self._failure: Exception | None = None
        self._unanswered_since: float | None = None
        self._log_start = 0

    async def __aenter__(self) -> Self:
        await self._endpoint.__aenter__()
        self._keeper = asyncio.create_task(self._keep_running())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        await self._endpoint.__aexit__()

    async def ready(self) -> None:
        await self._settled.wait()
        if self._failure:
            raise self._failure

    async def send(self, body: dict[str, Any]) -> Any:
        self._unanswered_since = self._unanswered_since or time.monotonic()
        try:
            response = await self._endpoint.send(body)
        except ServerFault:
            self._unanswered_since = None
            raise
        self._unanswered_since = None
        return response

    async def _keep_running(self) -> None:
        endings: list[float] = []
        try:
            while True:
                was_ready, how = await self._run_once()
                self._settled.clear()
                cause = f"{self.name} {how}. {self._last_words()} Its log is {self.log_path}."
                endings = [time.monotonic(), *(moment for moment in endings if time.monotonic() - moment < 3600)]
                lost_its_port = "address already in use" in self._log_tail().lower()
                if len(endings) > MOST_RESTARTS_IN_AN_HOUR or not (was_ready or lost_its_port):
                    raise FoundryError(f"{cause} The same command continues the work.")
                log.warning(f"{cause} It is started again.")
        except Exception as error:
            self._failure = error
            self._settled.set()

    async def _run_once(self) -> tuple[bool, str]:
        """Return whether the server came up, and how it ended."""
        port, started = find_free_port(HOST), time.monotonic()
        self._endpoint.url = f"http://{HOST}:{port}/v1"
        process = self._start([*self.launch.words, "--port", str(port)])
        try:
            while not await self._lists_the_model():
                if process.poll() is not None:
                    return False, f"ended with status {process.returncode} as it started"
                if time.monotonic() - started > STARTING_SECONDS:
                    return False, f"was not ready after {STARTING_SECONDS // 60} minutes"
                await asyncio.sleep(_POLL_SECONDS)
            log.info(f"{self.name} is ready on port {port}, after {time.monotonic() - started:.0f} s.")
            self._unanswered_since = None
            self._settled.set()
            while process.poll() is None:
                if self._unanswered_since and time.monotonic() - self._unanswered_since > self.longest_silence:
                    return True, f"answered nothing for {self.longest_silence:g} seconds (--request-timeout)"
                await asyncio.sleep(_POLL_SECONDS)
            return True, f"ended with status {process.returncode}"
        finally:
            _end(process)

    def _start(self, words: list[str]) -> subprocess.Popen[bytes]:
        log.info(f"Starting {self.launch.backend}. Its log is {self.log_path}")
        log.debug(shlex.join(words))
        # vLLM compiles kernels with programs from its own environment.
        path = os.pathsep.join([str(Path(words[0]).parent), os.environ.get("PATH", os.defpath)])
        # With several replicas, vLLM's own limit for loading the model is ten minutes.
        patient = {"VLLM_ENGINE_READY_TIMEOUT_S": str(STARTING_SECONDS)}
        with self.log_path.open("ab") as output:
            self._log_start = output.tell()
            return subprocess.Popen(
                ["bash", "-c", _GUARDED, "server", *words],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=patient | os.environ | _QUIET | {"VLLM_API_KEY": self._key, "PATH": path},
                start_new_session=True,
            )

    async def _lists_the_model(self) -> bool:
        with suppress(ServerFault, TimeoutError, LookupError, TypeError):
            listed = await asyncio.wait_for(self._endpoint.call("GET", "models"), 10)
            return any(model["id"] == self.launch.served_name for model in listed["data"])
        return False

    def _log_tail(self) -> str:
        with self.log_path.open("rb") as file:
            file.seek(max(self._log_start, self.log_path.stat().st_size - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace")

    def _last_words(self) -> str:
        """Quote the first error: the later ones only say that a worker has died."""
        lines = [" ".join(line.split()) for line in self._log_tail().splitlines() if line.strip()]
        said = next((line for line in lines if _ERROR_LINE.search(line)), lines[-1] if lines else "nothing")
        advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, said)]
        return " ".join([f"It said: {said[:600].rstrip('.')}.", *advice])


def _end(process: subprocess.Popen[bytes]) -> None:
    """End the whole group, since a worker that outlives its server keeps the GPU's memory."""
    with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_ENDING_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
