"""Running llama.cpp's programs."""

import json
import os
import secrets
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import torch
from gguf import GGUFReader

from llm_foundry.shared.serving.supervisor import ServerCommand, ServerProcess
from llm_foundry.shared.utils.errors import FoundryError, UserError

Post = Callable[[str, dict[str, Any]], Any]
"""Sends a path and a body to llama-server, and returns its answer."""

# On the CPU and with float32 attention, llama.cpp's logits differ from transformers' only by rounding.
_EXACT = ["--device", "none", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--fit", "off"]


@dataclass(frozen=True)
class LlamaCpp:
    """An installation of llama.cpp, in `folder` or on PATH."""

    folder: Path | None
    threads: int

    def check_installed(self) -> None:
        for name in ("server", "results", "quantize"):
            self._find(name)

    def _find(self, name: str) -> str:
        if not (found := shutil.which(f"llama-{name}", path=self.folder)):
            raise UserError(
                f"llama-{name} is not in {self.folder or 'PATH'}. Install llama.cpp as docs/gguf.md says, "
                "and give the folder of its programs as --llama-cpp."
            )
        return os.path.abspath(found)

    def _run(self, name: str, *words: object) -> str:
        argv = [self._find(name), *map(str, words)]
        result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if result.returncode:
            lines = result.stderr.strip().splitlines() or ["nothing"]
            said = next((line for line in lines if "error" in line or "failed" in line), lines[-1]).strip()
            raise FoundryError(f"llama-{name} ended with status {result.returncode}. It said: {said}")
        return result.stderr

    def _load_flags(self, model: Path, context: int) -> list[str]:
        return [*_EXACT, "--model", str(model), "--ctx-size", str(context), "--threads", str(self.threads)]

    def read_version(self) -> str:
        return self._run("server", "--version").partition("version: ")[2].partition("\n")[0]

    def quantize(self, source: Path, target: Path, kind: str) -> None:
        self._run("quantize", source, target, kind, self.threads)

    def compute_logits(self, model: Path, text: str, context: int, scratch: Path) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a text's ids, with BOS if the model has one, and the logits (tokens, vocabulary) after each."""
        source, target = scratch / "passage.txt", scratch / "logits.gguf"
        source.write_bytes(f"{text}\n".encode())  # it drops one last newline
        self._run("results", *self._load_flags(model, context), "--file", source, "--output", target)
        found = {tensor.name: torch.tensor(tensor.data) for tensor in GGUFReader(target).tensors}
        return found["tokens"].long(), found["logits"].reshape(len(found["tokens"]), -1)

    @contextmanager
    def serve(self, model: Path, context: int, scratch: Path) -> Iterator[Post]:
        """Run llama-server on loopback, with a key that the node's other users lack."""
        argv = [self._find("server"), *self._load_flags(model, context), "--alias", "model", "--host", "127.0.0.1"]
        argv += ["--parallel", "1", "--no-warmup", "--offline"]
        key = secrets.token_hex()
        command = ServerCommand("llama.cpp", argv, "model", key_variable="LLAMA_API_KEY", health_path="/health")
        with closing(ServerProcess(command, scratch / "server.log", key)) as server:

            def post(path: str, body: dict[str, Any]) -> Any:
                try:
                    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
                        connection.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {key}"})
                        answer = json.load(connection.getresponse())
                except (OSError, HTTPException):
                    raise server.make_error(f"did not answer {path}") from None
                if "error" in answer:
                    raise FoundryError(f"llama-server refuses {path}: {answer['error']['message']}")
                return answer

            while not server.is_ready():
                time.sleep(0.05)
            yield post
