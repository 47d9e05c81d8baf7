"""The server of `--backend transformers`: OpenAI's chat and completions API over batched decoding.

`transformers serve` answers one request at a time, and its continuous batching has no seed for each request.
"""

import argparse
import asyncio
import json
import os
from dataclasses import fields, replace
from typing import Any

import torch
from aiohttp import web
from jinja2 import TemplateError
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from llm_foundry.shared.chats.control_tokens import compile_alternatives, is_reply_tag
from llm_foundry.shared.chats.reasoning import THINK_CLOSE, THINK_OPEN
from llm_foundry.shared.chats.rendering import THOUGHT_TAGS
from llm_foundry.shared.models.device import has_fast_bfloat16
from llm_foundry.shared.models.files import get_stop_ids
from llm_foundry.shared.serving.batch_decoder import DecodingRow, decode_batch
from llm_foundry.shared.serving.commands import SERVER_KEY, TRANSFORMERS_BATCH_SIZE
from llm_foundry.shared.serving.options import SamplingParams
from llm_foundry.shared.serving.supervisor import LOOPBACK

_GATHER_SECONDS = 0.1  # without a new request, before a batch begins


def parse_args(words: list[str] | None = None) -> argparse.Namespace:
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("folder")
    add("--port", type=int, required=True)
    add("--max-model-len", type=int)
    add("--batch-size", type=int, default=TRANSFORMERS_BATCH_SIZE)
    add("--batch-tokens", type=int, default=32_768, help="that a batch may grow to, which bounds its cache")
    add("--dtype")
    add("--quantization", choices=["bnb-4bit", "bnb-8bit"])
    add("--trust-remote-code", action="store_true")
    return parser.parse_args(words)


def _load_model(args: argparse.Namespace) -> Any:
    on_gpu = torch.cuda.is_available()
    has_bfloat16 = on_gpu or has_fast_bfloat16("cpu")
    settings: dict[str, Any] = {"dtype": args.dtype or ("auto" if has_bfloat16 else "float32")}
    settings |= {"device_map": "auto"} if on_gpu else {}
    if args.quantization:
        four = args.quantization == "bnb-4bit"
        settings["quantization_config"] = BitsAndBytesConfig(not four, four, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(args.folder, trust_remote_code=args.trust_remote_code, **settings)
    return model.float() if model.dtype == torch.float16 and not (on_gpu or args.dtype) else model


class BatchingServer:
    """Queues requests, and answers them a batch at a time."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.model = args, _load_model(args)
        self.tokenizer = AutoTokenizer.from_pretrained(args.folder, trust_remote_code=args.trust_remote_code)
        self.stop_ids = set(get_stop_ids(args.folder, self.model.config, self.tokenizer))
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self.hidden = compile_alternatives([token for token in special if not is_reply_tag(token)])
        self.waiting: dict[DecodingRow, asyncio.Future[None]] = {}

    async def list_models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": self.args.folder}]})

    async def complete(self, request: web.Request) -> web.Response:
        if request.headers.get("Authorization") != f"Bearer {os.environ[SERVER_KEY]}":
            raise web.HTTPUnauthorized
        try:
            row = self._read_request(body := await request.json())
        except (ValueError, TypeError, LookupError, TemplateError) as error:
            return web.json_response({"error": str(error)}, status=400)
        self.waiting[row] = asyncio.get_running_loop().create_future()
        await self.waiting[row]
        usage = {"prompt_tokens": len(row.prompt), "completion_tokens": len(row.generated)}
        choice = self._format_choice(row, "messages" in body) | {"finish_reason": row.finish_reason}
        return web.json_response({"choices": [choice], "usage": usage})

    def _read_request(self, body: dict[str, Any]) -> DecodingRow:
        body = body | json.loads(body.get("generation_config", "{}")) | {"max_new_tokens": body["max_tokens"]}
        sampling = SamplingParams(**{key.name: body[key.name] for key in fields(SamplingParams) if key.name in body})
        if "messages" in body:
            settings = {"add_generation_prompt": True, "return_dict": False} | body.get("chat_template_kwargs", {})
            body["prompt"] = self.tokenizer.apply_chat_template(body["messages"], **settings)
        if context := self.args.max_model_len:
            if (room := context - len(body["prompt"])) < 1:
                raise ValueError(f"The prompt is longer than the context length, {context:,} tokens.")
            sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room))
        stops = [stop] if isinstance(stop := body.get("stop", []), str) else stop
        return DecodingRow(body["prompt"], sampling, self.stop_ids | set(body.get("stop_token_ids", [])), stops)

    def _format_choice(self, row: DecodingRow, is_chat: bool) -> dict[str, Any]:
        if is_chat and row.finish_reason == "stop" and getattr(self.tokenizer, "response_template", None):
            message = self.tokenizer.parse_response(row.generated, prefix=row.prompt)
            message.setdefault("reasoning", message.get("thinking"))
        else:
            text = self.tokenizer.decode(row.generated[:-1] if row.generated[-1] in row.stop_ids else row.generated)
            for opening, closing in THOUGHT_TAGS:  # in the one spelling by which the client finds a thought
                text = text.replace(opening.strip(), THINK_OPEN).replace(closing.strip(), THINK_CLOSE)
            message = {"content": self.hidden.sub("", text)}
        for stop in row.stop_strings:
            message["content"] = (message.get("content") or "").partition(stop)[0]
        return {"message": message} if is_chat else {"text": message["content"]}

    def _choose_batch(self) -> list[DecodingRow]:
        """Take the oldest request and those nearest to it in length, since padding costs as much as text."""
        oldest, batch = next(iter(self.waiting)), []
        for row in sorted(self.waiting, key=lambda row: abs(len(row.prompt) - len(oldest.prompt))):
            batch.append(row)
            longest = max(len(each.prompt) for each in batch) + max(each.sampling.max_new_tokens for each in batch)
            if len(batch) > self.args.batch_size or len(batch) * longest > self.args.batch_tokens:
                return batch[:-1] or batch
        return batch

    async def decode_forever(self) -> None:
        loop = asyncio.get_running_loop()

        def decode(batch: dict[DecodingRow, asyncio.Future[None]]) -> None:
            for row in decode_batch(self.model, self.tokenizer, list(batch)):
                loop.call_soon_threadsafe(batch[row].set_result, None)

        while True:
            before = len(self.waiting)
            await asyncio.sleep(_GATHER_SECONDS)
            if 0 < before == len(self.waiting):
                await asyncio.to_thread(decode, {row: self.waiting.pop(row) for row in self._choose_batch()})

    async def serve(self) -> None:
        """Run until an error in decoding ends the process, which the supervisor then reports."""
        app = web.Application(client_max_size=64 << 20)
        app.router.add_get("/v1/models", self.list_models)
        app.router.add_post("/v1/completions", self.complete)
        app.router.add_post("/v1/chat/completions", self.complete)
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, LOOPBACK, self.args.port).start()
        await self.decode_forever()


def main() -> None:
    asyncio.run(BatchingServer(parse_args()).serve())
