"""What TRL uses of vLLM, on the CPU: a sampler with its own weights in bfloat16, and a server around it.

Like vLLM's loaders, it knows weights by the names and shapes that they have in the model's files.
FAKE_VLLM_FAULT makes it keep its old weights (`stale`) or report probabilities at temperature 1 (`raw`).
"""

import argparse
import asyncio
import json
import os
import pkgutil
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import torch

MODULES = {
    "__init__": "from fake_vllm import LLM, SamplingParams, RequestOutput\n__version__ = '0.34.0'",
    "sampling_params": "StructuredOutputsParams = dict",
    "utils/network_utils": "import os\nget_ip = get_open_port = lambda: os.environ['VLLM_HOST_IP']",
    "distributed/weight_transfer/nccl_common": (
        "import fake_vllm\nfake_vllm.pretend_to_send_from_a_gpu()\ntrainer_init = lambda info: None"
    ),
    "distributed/weight_transfer/packed_tensor": "from fake_vllm import packed_nccl_broadcast_producer",
    "entrypoints/cli/main": "from fake_vllm import serve\nserve()",
}
SamplingParams = RequestOutput = SimpleNamespace


def installed_in(folder):
    """Return the environment of a process that finds this as `vllm`."""
    for name, source in MODULES.items():
        (path := folder / f"vllm/{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parent}", "FAKE_VLLM_FOLDER": str(folder)}


class LLM:
    def __init__(self, model, logprobs_mode, **_):
        from safetensors.torch import load_file
        from transformers import AutoModelForCausalLM

        assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        self.weights = {name: each.clone() for name, each in load_file(Path(model, "model.safetensors")).items()}
        self.is_outdated = False
        self.fault = os.environ.get("FAKE_VLLM_FAULT") or ("raw" if logprobs_mode != "processed_logprobs" else None)
        runner = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=runner))

    def load_weights(self, named):
        for name, weight in named if self.fault != "stale" else ():
            assert weight.shape == self.weights[name].shape, name
            self.weights[name], self.is_outdated = weight.detach().clone(), True

    def sleep(self, level):
        self.load_weights([(name, torch.zeros_like(weight)) for name, weight in self.weights.items()])

    def wake_up(self, tags=None):
        pass

    reset_prefix_cache = wake_up

    @torch.no_grad()
    def sample(self, prompt, settings):
        if self.is_outdated:
            given = {"config": self.model.config, "state_dict": dict(self.weights), "dtype": torch.bfloat16}
            self.model, self.is_outdated = type(self.model).from_pretrained(None, **given), False
        ids, scores = [], []
        while len(ids) < settings.max_tokens and not set(ids[-1:]) & set(settings.stop_token_ids):
            logits = self.model(torch.tensor([prompt + ids])).logits[0, -1].float()
            ids.append(int(torch.multinomial((logits / settings.temperature).softmax(0), 1)))
            scores.append(
                float((logits / (1 if self.fault == "raw" else settings.temperature)).log_softmax(0)[ids[-1]])
            )
        return ids, scores

    def generate(self, prompts, sampling_params, use_tqdm):
        for prompt in prompts:
            ids, scores = self.sample(prompt["prompt_token_ids"], sampling_params)
            told = [{token: SimpleNamespace(logprob=score, rank=1)} for token, score in zip(ids, scores, strict=True)]
            prompt["outputs"] = [SimpleNamespace(token_ids=ids, logprobs=told)]
        return [SimpleNamespace(**prompt) for prompt in prompts]


def _weights_file():
    return Path(os.environ["FAKE_VLLM_FOLDER"], "weights.pt")


def packed_nccl_broadcast_producer(iterator, **_):
    torch.save(list(iterator), _weights_file())


def pretend_to_send_from_a_gpu():
    """Called while TRL's client is imported, which insists on one."""
    if client := sys.modules.get("trl.generation.vllm_client"):
        gpu = type("Gpu", (), {"type": "cuda", "index": None, "__init__": lambda *_: None})
        client.torch = SimpleNamespace(**vars(torch) | {"device": gpu})


def is_admitted(middleware, path, headers):
    """Pass a request through the ASGI class that --middleware names."""
    admitted, sent = [], []

    async def app(*_):
        admitted.append(True)

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "path": path, "headers": [(k.lower().encode(), v.encode()) for k, v in headers.items()]}
    asyncio.run(pkgutil.resolve_name(middleware)(app)(scope, None, send))
    assert admitted or sent[0]["status"] == 401
    return bool(admitted)


def serve():
    parser = argparse.ArgumentParser()
    for name in (
        "command",
        "model",
        "--host",
        "--port",
        "--logprobs-mode",
        "--data-parallel-size",
        "--served-model-name",
        "--middleware",
    ):
        parser.add_argument(name)
    args, _ = parser.parse_known_args()
    assert os.environ["VLLM_SERVER_DEV_MODE"] == "1"
    engine = LLM(args.model, args.logprobs_mode)
    print(f"fake vLLM: {args.data_parallel_size} replicas", flush=True)
    about = {"weight_transfer_config": {}, "model_config": {"logprobs_mode": args.logprobs_mode}}

    def choice(prompt, settings):
        ids, scores = engine.sample(prompt, settings)
        told = {"tokens": [f"token_id:{n}" for n in ids], "token_logprobs": scores, "top_logprobs": [None] * len(ids)}
        return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": told}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked = SimpleNamespace(**json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}"))
            if args.middleware and not is_admitted(args.middleware, self.path, self.headers):
                return self.send_error(401)
            answer = {"data": [{"id": args.served_model_name}], "vllm_config": about, "world_size": 1}
            if self.path == "/finish_weight_update":
                engine.load_weights(torch.load(_weights_file()))
            if self.path == "/v1/completions":
                answer = {"choices": [choice(prompt, asked) for prompt in asked.prompt for _ in range(asked.n)]}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_POST = do_GET

    HTTPServer((args.host, int(args.port)), Handler).serve_forever()
