"""The supervisor and the chat client without any workflow: as a judge would use them, and on GRPO's rollout node."""

import asyncio
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import requests
from trl.generation import vllm_client, vllm_generation

from llm_foundry.alignment.rollouts import node
from llm_foundry.shared.serving.options import SamplingParams, ServerOptions
from llm_foundry.shared.serving.protocol import ChatRequest
from llm_foundry.shared.serving.served_model import ServedModel

from fake_openai import FakeServer, as_vllm, echo
from fake_vllm import is_admitted
from helpers import ROOT, is_alive, read_jsonl, wait_for, write

SERVE = f"""
import runpy
runpy.run_path({str(ROOT / "shared/checkout.py")!r})
from llm_foundry.alignment.rollouts import node
node.serve(2, "127.0.0.1")
"""
KEY = "known-to-the-ranks"
TRL_ARGS = SimpleNamespace(
    vllm_max_model_length=64,
    vllm_model_impl="vllm",
    vllm_tensor_parallel_size=1,
    vllm_importance_sampling_correction=False,
    trust_remote_code=False,
)


def assert_started_once_and_ended(site):
    (start,) = read_jsonl(site / "starts.jsonl")
    assert wait_for(lambda: not any(map(is_alive, start["processes"])), SimpleNamespace(poll=lambda: None), 60)


def ask(options, log_path, *questions):
    async def ask_all():
        model = ServedModel.open(options, params := SamplingParams(max_new_tokens=8))
        async with model.connect(log_path) as client:
            chats = [[{"role": "user", "content": question}] for question in questions]
            return await asyncio.gather(*(client.complete(ChatRequest(chat, params)) for chat in chats))

    return asyncio.run(ask_all())


def test_a_client_of_a_local_server_needs_no_workflow(tmp_path, monkeypatch):
    for name, value in as_vllm(tmp_path / "site").items():
        monkeypatch.setenv(name, value)
    model = write(tmp_path / "model/config.json", b"{}").parent
    first, second = ask(ServerOptions(str(model), backend="vllm"), tmp_path / "server.log", "Ash?", "Elm?")
    assert "Ash?" in first.text and "Elm?" in second.text
    assert_started_once_and_ended(tmp_path / "site")


def test_the_client_keeps_to_its_concurrency_and_by_default_samples_from_the_plain_distribution(tmp_path):
    at_once = [0]

    async def answer(body):
        at_once.append(at_once[-1] + 1)
        await asyncio.sleep(0.1)
        at_once.append(at_once[-1] - 1)
        return echo(body)

    with FakeServer(answer) as server:
        ask(ServerOptions(**server.flags, concurrency=2), tmp_path / "unused.log", *"abcdef")
    assert max(at_once) == 2
    names = ("temperature", "top_k", "top_p", "repetition_penalty")
    assert [[body[name] for name in names] for body in server.requests] == [[1, 0, 1, 1]] * 6


@pytest.fixture
def rollout_rank(tmp_path, monkeypatch):
    """The rank that serves rollouts, once rank 0 has its URL. The user has set a key for other servers."""
    monkeypatch.setenv("LLM_FOUNDRY_JOB_FOLDER", str(tmp_path))
    monkeypatch.setenv("LLM_FOUNDRY_RANKS_KEY", KEY)
    monkeypatch.setattr(vllm_generation, "VLLMClient", vllm_client.VLLMClient)  # to be restored
    monkeypatch.setattr(node, "STARTUP_SECONDS", 120)
    variables = as_vllm(tmp_path / "site") | {"PYTHONPATH": f"{tmp_path / 'site'}:{ROOT / 'tests'}"}
    variables |= {"VLLM_API_KEY": "for-another-server"}
    with subprocess.Popen([sys.executable, "-c", SERVE], env=os.environ | variables, stderr=subprocess.PIPE) as rank:
        try:
            rank.url = node.start_server("policy", TRL_ARGS)
            yield rank
        finally:
            rank.kill()


def test_the_rollout_server_answers_only_trl_and_ends_with_the_work(rollout_rank, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NETRC", str(write(tmp_path / "netrc", b"default login other password other")))
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    assert requests.get(f"{rollout_rank.url}/v1/models").status_code == 401
    assert vllm_generation.VLLMClient(rollout_rank.url).model.startswith("policy-")
    write(tmp_path / "rollouts-over.json", b"true")
    assert KEY.encode() not in rollout_rank.communicate(timeout=60)[1] and rollout_rank.returncode == 0
    assert_started_once_and_ended(tmp_path / "site")
    words = read_jsonl(tmp_path / "site/starts.jsonl")[0]["words"]
    assert KEY not in str([words, rollout_rank.url, *(path.read_text() for path in tmp_path.glob("rollouts-*"))])


def test_the_paths_that_vllm_leaves_open_need_the_key_too(monkeypatch):
    command = node.build_server_command({"argv": [], "tensor_parallel": 1}, 1, "127.0.0.1")
    monkeypatch.syspath_prepend(command.env["PYTHONPATH"].split(os.pathsep)[0])
    monkeypatch.setenv(command.key_variable, KEY)
    middleware = command.argv[command.argv.index("--middleware") + 1]
    assert is_admitted(middleware, "/health", {})
    for path in ("/update_weights", "/collective_rpc", "/invocations", "/health/"):
        assert is_admitted(middleware, path, {"Authorization": f"Bearer {KEY}"})
        assert not any(is_admitted(middleware, path, given) for given in ({}, {"Authorization": "Bearer other"}))


def test_the_rollout_server_and_its_workers_end_when_their_rank_is_killed(rollout_rank, tmp_path):
    rollout_rank.kill()
    assert_started_once_and_ended(tmp_path / "site")


def test_a_dead_rollout_server_fails_the_job_and_is_not_restarted_with_stale_weights(rollout_rank, tmp_path):
    os.kill(read_jsonl(tmp_path / "site/starts.jsonl")[0]["processes"][0], signal.SIGKILL)
    assert b"server ended with status -9" in rollout_rank.communicate(timeout=60)[1]
    assert rollout_rank.returncode == 1
    assert_started_once_and_ended(tmp_path / "site")
