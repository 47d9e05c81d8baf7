"""An OpenAI-style server on loopback, whose replies and faults a test chooses.

It also stands in for `vllm serve` and `sglang serve`, and for the providers whose refusals are given below.
"""

import argparse
import asyncio
import inspect
import json
import os
import sys
import threading
from collections import Counter
from pathlib import Path

from aiohttp import web

MODEL = "org/teacher"


def last_turn(body):
    return body["messages"][-1]["content"] if "messages" in body else f"Sample {body['seed']}"


def echo(body):
    return f"Re: {last_turn(body)}"


def completion(text, finish="stop", **more):
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **more}, "finish_reason": finish}
    return {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": len((text or "").split())}}


def error(status, message="It went wrong.", **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


def like_a_reasoning_model(body):
    """OpenAI's, which names one fault at a time."""
    for name in ("top_k", "repetition_penalty", "chat_template_kwargs"):
        if name in body:
            return error(400, f"Unknown parameter: '{name}'.")
    if "max_tokens" in body:
        advice = "Use 'max_completion_tokens' instead."
        return error(400, f"Unsupported parameter: 'max_tokens' is not supported with this model. {advice}")
    if (value := body.get("temperature", 1)) != 1:
        advice = "Only the default (1) value is supported."
        return error(400, f"Unsupported value: 'temperature' does not support {value} with this model. {advice}")
    if "top_p" in body:
        return error(400, "Unsupported parameter: 'top_p' is not supported with this model.")
    return echo(body)


def like_gemini(body):
    if body["seed"] >= 2**31:
        return error(400, f"Invalid value at 'generation_config.seed' (TYPE_INT32), {body['seed']}")
    return echo(body)


def like_sglang(body):
    """The checks of srt/sampling/sampling_params.py, in the shape of its errors."""
    message = None
    if (top_k := body.get("top_k", -1)) < 1 and top_k != -1:
        message = f"top_k must be -1 (disable) or at least 1, got {top_k}."
    elif not 0 < (penalty := body.get("repetition_penalty", 1)) <= 2:
        message = f"repetition_penalty must be in (0, 2] (1.0 = no penalty), got {penalty}."
    refusal = {"object": "error", "message": message, "type": "BadRequestError", "param": None, "code": 400}
    return web.json_response(refusal, status=400) if message else echo(body)


class FakeServer:
    """`answer(body)` may be async. It returns the reply's text, a `completion` or an `error`."""

    def __init__(self, answer=echo, model=MODEL, key=None, port=0):
        self.answer, self.model, self.key, self.port = answer, model, key, port
        self.requests, self.answered = [], Counter()
        self.in_flight = self.most_in_flight = 0
        self.is_warm = True
        self.loop = asyncio.new_event_loop()

    @property
    def flags(self):
        return {"model": self.model, "endpoint": f"http://127.0.0.1:{self.port}/v1"}

    def __enter__(self):
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self.loop.call_soon_threadsafe(self.loop.stop)

    def start(self):
        asyncio.run_coroutine_threadsafe(self._start(), self.loop).result()

    def stop(self):
        asyncio.run_coroutine_threadsafe(self.runner.cleanup(), self.loop).result()

    async def _start(self):
        app = web.Application(client_max_size=1 << 26)
        app.add_routes([web.post("/v1/chat/completions", self._chat), web.get("/v1/models", self._models)])
        app.add_routes([web.post("/v1/completions", self._chat), web.get("/health", self._health)])
        self.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.001, access_log=None)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port, backlog=2048).start()
        self.port = self.runner.addresses[0][1]

    async def _models(self, request):
        refusal = self._refusal(request)
        return web.json_response({"data": [{"id": self.model}]}) if refusal is None else refusal

    async def _health(self, request):
        return web.Response(status=200 if self.is_warm else 503)

    def _refusal(self, request):
        given = request.headers.get("Authorization")
        return error(401, f"Incorrect API key: {given}") if self.key and given != f"Bearer {self.key}" else None

    async def _chat(self, request):
        self.requests.append(body := await request.json())
        if (refusal := self._refusal(request)) is not None:
            return refusal
        if body["model"] != self.model:
            return error(404, f"The model `{body['model']}` does not exist.")
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            reply = self.answer(body)
            reply = await reply if inspect.isawaitable(reply) else reply
        finally:
            self.in_flight -= 1
        if isinstance(reply, web.Response):
            return reply
        self.answered[body["seed"]] += 1
        reply = completion(reply) if isinstance(reply, str) else reply
        if request.path == "/v1/completions":
            reply["choices"][0]["text"] = reply["choices"][0].pop("message")["content"]
        return web.json_response(reply)


def as_vllm(folder):
    """Return the variables under which the scripts start this file as vLLM. It notes its starts in `starts.jsonl`.

    Files in the folder steer it: `delay` holds the seconds per reply, and with `oom` it fails to start. The prompt
    "die" kills it once, and "freeze" stops it once.
    """
    (folder / "vllm/entrypoints/cli").mkdir(parents=True)
    (folder / "vllm/entrypoints/cli/main.py").write_text("import fake_openai\nfake_openai.serve()")
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}:{Path(__file__).parent}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    return {"LLM_FOUNDRY_VLLM_PYTHON": str(python), "FAKE_VLLM_FOLDER": str(folder)}


def as_sglang(folder):
    """Likewise for SGLang. It also notes the requests, in `requests.jsonl`."""
    (folder / "sglang/cli").mkdir(parents=True)
    (folder / "sglang/cli/main.py").write_text("from fake_openai import serve_sglang as main")
    variables = as_vllm(folder)
    return {"LLM_FOUNDRY_SGLANG_PYTHON": variables.pop("LLM_FOUNDRY_VLLM_PYTHON")} | variables


def serve_sglang():
    """It takes its key from a flag alone, and lists its model while it still warms up."""
    parser, folder = argparse.ArgumentParser(allow_abbrev=False), Path(os.environ["FAKE_VLLM_FOLDER"])
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8_e5m2", "fp8_e4m3", "bf16"])
    for name in ("--model-path", "--served-model-name", "--port", "--api-key"):
        parser.add_argument(name, required=True)
    args, _ = parser.parse_known_args()
    start = {"words": sys.argv[1:], "shown": Path("/proc/self/cmdline").read_text(), "processes": [os.getpid()]}
    (folder / "starts.jsonl").write_text(json.dumps(start) + "\n")

    def answer(body):
        with (folder / "requests.jsonl").open("a") as file:
            file.write(json.dumps(body | {"is_warm": server.is_warm}) + "\n")
        return like_sglang(body)

    server = FakeServer(answer, args.served_model_name, args.api_key, int(args.port))
    server.is_warm = False
    with server:
        threading.Event().wait(0.7)
        server.is_warm = True
        threading.Event().wait()


def serve():
    import signal
    import subprocess

    folder, words = Path(os.environ["FAKE_VLLM_FOLDER"]), sys.argv[1:]
    worker = subprocess.Popen(["sleep", "600"])
    with (folder / "starts.jsonl").open("a") as file:
        variables = {name: value for name, value in os.environ.items() if name.startswith("VLLM_")}
        file.write(json.dumps({"words": words, "variables": variables, "processes": [os.getpid(), worker.pid]}) + "\n")
    if (folder / "oom").exists():
        print("(EngineCore) torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")

    async def answer(body):
        for prompt, number in (("die", signal.SIGKILL), ("freeze", signal.SIGSTOP)):
            if last_turn(body) == prompt and not (folder / prompt).exists():
                (folder / prompt).touch()
                signal.raise_signal(number)  # in this thread, which could otherwise still answer
        await asyncio.sleep(float((folder / "delay").read_text()) if (folder / "delay").exists() else 0)
        return echo(body)

    name, port = (words[words.index(flag) + 1] for flag in ("--served-model-name", "--port"))
    with FakeServer(answer, name, os.environ.get("VLLM_API_KEY"), int(port)):
        threading.Event().wait()
