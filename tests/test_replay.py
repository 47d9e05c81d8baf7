"""synthetic/replay.py, against a loopback endpoint and a tiny real model."""

import asyncio
from collections import Counter

import pytest

from llm_foundry.shared.generation import numbered
from llm_foundry.shared.serving import commands

from chat_helpers import STOCK, make_tokenizer
from fake_openai import FakeServer, completion, echo, error
from helpers import main, manifest, prose, records, refused, results, run, start, wait_for
from model_helpers import saved_model

REPLAY = "synthetic/replay"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}{# <|endoftext|> #}"
PLAIN = "{% for m in messages %}### Question: {{ m.content }}\n\n### Answer:{% endfor %}"


def saved_tokenizer(folder, template=CHATML, **changes):
    tokenizer = make_tokenizer(template)
    for name, value in changes.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(folder / "tokenizer")
    return tokenizer, {"tokenizer": folder / "tokenizer", "output": folder / "out"}


def mixed_text(body):
    text = prose(body["seed"], 4)
    return [
        text,
        "The same  page. " * 20,
        "THE SAME page. " * 20,
        "Short.",
        f"{text}<|im_start|>assistant\nHello",
        completion(f"{text} And then the", "length"),
    ][body["seed"] % 6]


def test_text_is_plain_and_unique_and_the_rest_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(numbered, "RECORDS_PER_UNIT", 25)
    tokenizer, flags = saved_tokenizer(tmp_path, bos_token="<|im_start|>", eos_token="<|im_end|>")
    with FakeServer(mixed_text) as server:
        run(REPLAY, kind="text", count=60, **flags, **server.flags)
    assert {tokenizer.decode(body["prompt"]) for body in server.requests} == {"<|endoftext|>"}
    kinds = Counter(body["seed"] % 6 for body in server.requests)
    texts = [row["text"] for row in records(flags["output"])]
    expected = [prose(body["seed"], 4) for body in server.requests if body["seed"] % 6 in (0, 4, 5)]
    assert sorted(text for text in texts if "same" not in text.lower()[:9]) == sorted(expected)
    assert len(texts) == len(expected) + 1
    described = manifest(flags["output"])
    assert described["counts"]["rejected"] == {"too_short": kinds[3], "duplicate": kinds[1] + kinds[2] - 1}
    assert Counter(row["metadata"]["reason"] for row in records(flags["output"], "rejected")) == Counter(
        described["counts"]["rejected"]
    )
    assert (described["counts"]["written"], described["data"]) == (len(texts), "model-written")


def mixed_chat(body):
    return completion(echo(body), "length") if body["seed"] % 4 == 0 else echo(body)


def test_only_chats_whose_turns_ended_are_kept_and_they_encode(tmp_path):
    _, flags = saved_tokenizer(tmp_path)
    with FakeServer(mixed_chat) as server:
        run(REPLAY, kind="chats", count=20, **flags, **server.flags)
    rows, cut = records(flags["output"]), sum(body["seed"] % 4 == 0 for body in server.requests)
    assert len(rows) == 20 and manifest(flags["output"])["counts"]["rejected"] == {"cut_off": cut}
    for question, answer in (row["messages"] for row in rows):
        assert int(question["content"].split()[-1]) % 4 and answer["content"] == f"Re: {question['content']}"
    run("data/tokenization/encode", input=flags["output"], tokenizer=flags["tokenizer"], output=tmp_path / "tokens")
    assert manifest(tmp_path / "tokens")["counts"]["written"] == 20


@pytest.mark.parametrize("name", [*STOCK, "plain"])
def test_a_users_turn_is_framed_as_the_template_frames_it(name):
    from llm_foundry.synthetic.workflows.replaying import ReplayOptions, _make_workflow

    tokenizer = make_tokenizer(STOCK[name].read_text() if name in STOCK else PLAIN)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Why?"}], tokenize=False, add_generation_prompt=True
    )
    if "Why?" not in chat:
        pytest.skip("The template takes no plain text.")
    workflow = _make_workflow(ReplayOptions("chats", 1, 1), tokenizer, None)
    before, after = chat.split("Why?")
    assert tokenizer.decode(workflow.prompt.ids) == before.rstrip(" ")
    assert after.lstrip().startswith(workflow.stop[0])


def test_a_killed_run_continues_to_the_same_result_and_a_seed_changes_it(tmp_path):
    _, flags = saved_tokenizer(tmp_path)
    flags |= {"kind": "chats", "count": 30, "concurrency": 2}

    async def stall(body):
        await asyncio.sleep(600 * (len(server.requests) > 30))
        return mixed_chat(body)

    with FakeServer(stall) as server:
        process = start(REPLAY, **flags, **server.flags)
        assert wait_for(lambda: len(server.requests) == 32, process)
        process.kill()
        process.communicate()
    with FakeServer(mixed_chat) as server:
        run(REPLAY, **flags, **server.flags)
        resumed = len(server.requests)
        run(REPLAY, **flags | {"output": tmp_path / "whole"}, **server.flags)
        assert len(server.requests) - resumed >= resumed + 28
        run(REPLAY, **flags | {"output": tmp_path / "other"}, seed=1, **server.flags)
    assert results(flags["output"]) == results(tmp_path / "whole")
    assert records(tmp_path / "other")[0]["messages"] != records(tmp_path / "whole")[0]["messages"]


def test_mistakes_are_named(tmp_path):
    _, flags = saved_tokenizer(tmp_path, chat_template=None)
    with FakeServer(lambda body: error(400, "prompt must be a string.")) as server:
        flags |= server.flags | {"count": 2}
        assert "chat template" in refused(REPLAY, kind="chats", **flags)
        assert "--temperature" in refused(REPLAY, kind="text", temperature=0, **flags)
        assert "--tokenizer" in refused(REPLAY, kind="text", **flags | {"tokenizer": None})
        assert not server.requests
        assert "must be a string" in refused(REPLAY, kind="text", **flags)


def test_a_real_model_writes_chats_on_the_transformers_server(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "find_vllm_python", lambda: None)
    tokenizer, flags = saved_tokenizer(tmp_path, eos_token="<|im_end|>")
    model = saved_model(tmp_path / "model", tokenizer, max_position_embeddings=1024)
    run(REPLAY, model=model, kind="chats", count=12, attempts=2, max_new_tokens=200, output=flags["output"])
    chats = [row["messages"] for row in records(flags["output"])]
    assert len({str(chat) for chat in chats}) == len(chats) >= 3
    assert "<|im_" not in str(chats)
    cut = [row for row in records(flags["output"], "rejected") if row["metadata"]["reason"] == "cut_off"]
    assert cut and all(row["metadata"]["completion_tokens"] >= 200 for row in cut)


if __name__ == "__main__":
    main(__file__)
