"""What generate.py and constitutional.py ask, and what they make of the replies."""

import json
import random
import sys

import pytest

from llm_foundry.shared.generation.chunking import TokenChunker
from llm_foundry.shared.generation.templates import fill, find_placeholders
from llm_foundry.shared.serving import commands
from llm_foundry.shared.utils.config import read_config
from llm_foundry.synthetic.workflows.schemas import InvalidReply, ReplySchema

from alignment_helpers import DPO, SFT, flags_of
from fake_openai import MODEL, FakeServer, completion, echo, error, last_turn
from helpers import ROOT, documents, ids, main, manifest, prose, records, refused, results, run, write
from training_helpers import tiny_backbone

GENERATE, CONSTITUTIONAL = "synthetic/generate", "synthetic/constitutional"
CONFIGS = ROOT / "synthetic/configs"
CONSTITUTION = CONFIGS / "constitution.md"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generated(folder, rows, answer=echo, script=GENERATE, name="in.jsonl", **flags):
    """Return the requests, in the order of their last turns."""
    with FakeServer(answer) as server:
        run(script, input=write(folder / name, rows), output=folder / "out", **server.flags | flags)
    return sorted(server.requests, key=last_turn)


def reasons(folder):
    return {row["id"]: row["metadata"]["reason"] for row in records(folder / "out", "rejected")}


def test_requests_state_their_sampling_and_have_distinct_seeds_that_repeat(tmp_path):
    rows = [{"id": "same", "text": "Hello"}] * 20
    first, again, other = (
        generated(tmp_path / name, rows, samples=3, seed=seed) for name, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    seeds = [{body.pop("seed") for body in requests} for requests in (first, again, other)]
    assert len(seeds[0]) == 60 and seeds[0] == seeds[1] and not seeds[0] & seeds[2]
    sampling = {"temperature": 0.5, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.2}
    messages = [{"role": "user", "content": "Hello"}]
    assert first[0] == {"model": MODEL, "messages": messages, "max_tokens": 4096, **sampling}
    assert results(tmp_path / "a/out") == results(tmp_path / "b/out")
    found = records(tmp_path / "a/out")
    assert ids(found)[:3] == ["same/0/0", "same/0/1", "same/0/2"]
    assert {row["metadata"]["sampling"].pop("seed") for row in found} == seeds[0]
    assert found[1]["metadata"] == {
        "source_id": "same",
        "chunk": 0,
        "sample": 1,
        "input": "Hello",
        "reasoning": "",
        "model": MODEL,
        "sampling": sampling | {"max_new_tokens": 4096},
        "finish_reason": "stop",
        "prompt_tokens": 7,
        "completion_tokens": 2,
    }


def test_a_server_without_top_k_is_used_without_it_and_the_records_say_so(tmp_path):
    def strict(body):
        return error(400, "Unrecognized request argument supplied: top_k") if "top_k" in body else echo(body)

    requests = generated(tmp_path, documents(3), strict, extra_body='{"user": "me", "top_p": null}')
    assert requests[-1]["user"] == "me" and "top_p" not in requests[-1]
    assert records(tmp_path / "out")[0]["metadata"]["sampling"].keys() == {
        "temperature",
        "max_new_tokens",
        "seed",
        "user",
    }


@pytest.mark.parametrize("config", [None, CONFIGS / "questions.toml"])  # which asks for no thinking
def test_only_whole_answers_are_kept_and_reasoning_stands_apart(config, tmp_path):
    replies = {
        "field": completion("Yes.", reasoning="Hm."),
        "older field": completion("Yes.", reasoning_content="Hm."),
        "tags": "<think>\nHm.\n</think>\n\nYes.",
        "opened by the template": "Hm.</think>Yes.",
        "quote </think>": "It ends with </think> here.",
        "half a character": "Yes \ud83d",
        "cut": completion("Yes, bu", "length"),
        "cut in thought": completion("<think>Hm", "length"),
        "only thought": "<think>Hm.</think>",
        "null": completion(None),
        "filtered": completion("", "content_filter"),
        "tool": completion("Calling.", "tool_calls"),
    }
    rows = [{"id": name, "text": name} for name in replies]
    generated(tmp_path, rows, lambda body: replies[last_turn(body)], config=config, prompt="{text}")
    kept = [(row["text"], row["metadata"]["reasoning"]) for row in records(tmp_path / "out")]
    assert kept == [("Yes.", "Hm.")] * 4 + [("It ends with </think> here.", ""), ("Yes \ufffd", "")]
    assert list(reasons(tmp_path).values()) == [
        "cut_off",
        "cut_off",
        "empty",
        "empty",
        "content_filter",
        "not_an_answer",
    ]
    assert records(tmp_path / "out", "rejected")[0]["text"] == "Yes, bu"
    counts = manifest(tmp_path / "out")["counts"]
    assert counts["read"] == counts["written"] + sum(counts["rejected"].values()) == len(rows)


def test_prompts_take_any_column_and_braces_stay_text(tmp_path):
    row = {"ID": 7, "body": "f{x} {title} {{a}} {0}", "Title": "{body}", "model": "T", "metadata": {"site": {"n": 3}}}
    prompt = r'{title}|{body}|{site.n}|{id}|{style} {"a": {"b": 1}} \boxed{} {{title}}'
    (body,) = generated(
        tmp_path, [row], prompt=prompt, system_prompt="On {title}", fill="style={id}=x", text_key="body"
    )
    assert body["messages"] == [
        {"role": "system", "content": "On {body}"},
        {"role": "user", "content": r'{body}|f{x} {title} {{a}} {0}|3|7|{id}=x {"a": {"b": 1}} \boxed{} {title}'},
    ]
    (found,) = records(tmp_path / "out")
    kept = {"site": {"n": 3}, "Title": "{body}", "model_": "T", "model": MODEL, "input": row["body"]}
    assert found["id"] == "7" and kept.items() <= found["metadata"].items()


def test_filling_never_changes_a_value():
    rng = random.Random(0)
    for _ in range(2000):
        value = "".join(rng.choices(["{", "}", "a", "{a}", "\\1", "$", " "], k=6))
        assert fill("<{a}|{título}|{मूल पाठ}>", {"a": value, "título": "", "मूल पाठ": value}) == f"<{value}||{value}>"
    assert find_placeholders('{} {1} { a } {"a"} {a: b} {a,b} {{a}}') == []


def test_a_table_needs_no_text_column_and_chosen_columns_are_kept(tmp_path):
    table = "\ufeffMy topics;;\r\nTopic;Level;Note\r\nNA;007;x\r\n\r\n".encode()
    (body,) = generated(tmp_path, table, name="IN.CSV", prompt="{topic} for {level}", keep_columns="level")
    assert last_turn(body) == "NA for 007"
    metadata = records(tmp_path / "out")[0]["metadata"]
    assert metadata["level"] == "007" and "Note" not in metadata


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"prompt": r"{text} in \boxed{answer}"}, "write {{answer}} to keep"),
        ({"prompt": "Summarise:"}, "uses nothing of the records"),
        ({"text_key": "body"}, "Set --text-key to one of: id, text"),
        ({"fill": "txet=a"}, "--fill takes NAME=VALUE"),
        ({"config": CONFIGS / "translate.toml"}, "--fill target_language=VALUE"),
        ({"samples": 2, "temperature": 0}, "would be the same"),
        ({"max_model_len": 2048}, "leaves no room"),
        ({"schema": '{"type": "thing"}'}, "no JSON schema"),
        ({"schema": '{"$ref": "other.json"}'}, "refers to 'other.json'"),
        ({"write_as": "labels"}, "needs a --schema"),
    ],
)
def test_a_mistake_is_found_before_any_request(flags, message, tmp_path):
    with FakeServer() as server:
        given = write(tmp_path / "in.jsonl", documents(3))
        assert message in refused(GENERATE, input=given, output=tmp_path / "out", **flags, **server.flags)
    assert not server.requests and not (tmp_path / "out").exists()


def test_a_prompt_that_is_a_list_of_turns_is_not_sent_as_json(tmp_path):
    given = write(tmp_path / "in.jsonl", [{"prompt": [{"role": "user", "content": "Oi"}]}])
    with FakeServer() as server:
        assert "it has no 'text'" in refused(GENERATE, input=given, output=tmp_path / "out", **server.flags)


def test_bad_rows_are_counted_and_the_limit_spans_files(tmp_path):
    write(tmp_path / "in/a.jsonl", b'{"id": "blank", "text": " "}\n{oops\n{"id": "a", "text": "A"}\n')
    for name in "bc":
        write(tmp_path / f"in/{name}.jsonl", documents(3, name))
    with FakeServer() as server:
        run(GENERATE, input=tmp_path / "in", output=tmp_path / "out", limit=3, **server.flags)
    assert ids(records(tmp_path / "out")) == ["a", "b-0", "b-1"] and len(server.requests) == 3
    assert list(reasons(tmp_path).values()) == ["missing_field", "malformed"]
    assert manifest(tmp_path / "out")["counts"]["read"] == 5


@pytest.mark.parametrize("exact", [False, True])
def test_chunks_add_up_to_the_text_and_fit(exact, prepared):
    chunker, rng = TokenChunker((prepared / "tok/tokenizer.json").read_text() if exact else None), random.Random(0)
    for _ in range(100):
        text = "".join(
            rng.choices(["The baka", " ", ". ", "\n", "\n\n", "日本語。", "😀", "x" * 40], k=rng.randint(1, 200))
        )
        chunks = list(chunker.split(text, most := rng.randint(8, 80)))
        assert "".join(chunks) == text
        assert max(map(chunker.count, chunks)) <= most + 2  # a cut word may split otherwise
        assert len(chunks) <= 1 + 6 * chunker.count(text) / most


def test_long_inputs_are_cut_at_paragraphs_to_fit_the_context(prepared, tmp_path):
    paragraphs = [prose(number, 3) + "\n\n" for number in range(6)]
    rows = [{"id": "long", "text": "".join(paragraphs)}, {"id": "short", "text": "Hi"}]
    most = max(map(TokenChunker((prepared / "tok/tokenizer.json").read_text()).count, paragraphs)) + 5
    flags = {"tokenizer": prepared / "tok", "max_new_tokens": 100, "max_model_len": 100 + 128 + most}
    for mode in ("split", "truncate", "drop"):
        generated(tmp_path / mode, rows, overlong=mode, **flags)
    found = records(tmp_path / "split/out")
    assert [row["metadata"]["input"] for row in found] == [*paragraphs, "Hi"]
    assert ids(found) == [*(f"long/{number}/0" for number in range(6)), "short"]
    assert ids(records(tmp_path / "truncate/out")) == ["long", "short"]
    assert reasons(tmp_path / "drop") == {"long": "too_long"}


def test_replies_are_checked_against_the_schema_here(tmp_path):
    schema = {"type": "object", "required": ["n"], "properties": {"n": {"$ref": "#/$defs/n"}}}
    schema["$defs"] = {"n": {"type": "number", "maximum": 5}}
    replies = ['{"n":1}', 'Sure:\n```json\n{"n": 1}\n```', '{"n": 9}', '{"n": NaN}', "One.", "[" * 100_000]
    rows = [{"id": number, "text": reply} for number, reply in enumerate(replies)]
    requests = generated(tmp_path, rows, last_turn, schema=json.dumps(schema), max_input_tokens=10**6)
    assert requests[0]["response_format"]["json_schema"]["schema"] == schema
    assert [row["text"] for row in records(tmp_path / "out")] == ['{"n": 1}'] * 2
    assert reasons(tmp_path) == {"2": "wrong_shape", "3": "invalid_json", "4": "invalid_json", "5": "invalid_json"}


# The ready workflows


@pytest.mark.parametrize("name", ["rephrase", "questions", "translate"])
def test_a_ready_workflow_sends_the_document(name, tmp_path):
    more = {"fill": "target_language=Bengali"} if name == "translate" else {}
    (body,) = generated(tmp_path, [{"text": "A {b}."}], config=CONFIGS / f"{name}.toml", **more)
    assert "\nA {b}." in last_turn(body) and last_turn(body).count("{") == 1
    assert body["chat_template_kwargs"] == {"enable_thinking": False}


def test_educational_scores_feed_the_classifier_as_model_labelled(prepared, tmp_path):
    def judge(body):
        return json.dumps({"justification": "Short.", "score": 1 + len(last_turn(body)) % 5})

    rows = [row | {"score": 0.99} for row in documents(40, sentences=1)]
    generated(tmp_path, rows, judge, config=CONFIGS / "educational-score.toml")
    found = records(tmp_path / "out")
    assert [row["text"] for row in found] == [row["text"] for row in rows]
    assert {"labels": "model-labelled", "model": MODEL, "score_": 0.99}.items() <= found[0]["metadata"].items()
    assert manifest(tmp_path / "out")["labels"] == "model-labelled"
    flags = {"model": tiny_backbone("bert", prepared, tmp_path), "epochs": 1, "max_length": 8}
    run("data/filters/train_classifier", input=tmp_path / "out", output=tmp_path / "classifier", **flags)
    assert manifest(tmp_path / "classifier")["counts"]["written"] == 40


def trained_on(script, source, base_model, folder):
    run(script, **flags_of(script, base_model, folder, max_steps=1) | {"input": source})
    return manifest(folder / "model")["counts"]


def test_dialogues_and_answered_prompts_feed_sft(base_model, tmp_path):
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    rows = documents(4, sentences=1)
    schema = ReplySchema(read_config(CONFIGS / "dialogue.toml")["schema"])
    for wrong in (turns[::-1] * 2, [*turns * 2, turns[0]], [turns[0], *turns, turns[1]]):
        with pytest.raises(InvalidReply):
            schema.parse(json.dumps({"messages": wrong}))
    generated(tmp_path / "a", rows, lambda body: json.dumps({"messages": turns * 2}), config=CONFIGS / "dialogue.toml")
    generated(tmp_path / "b", [{"prompt": "Why?"}] * 4, lambda body: "<think>Hm.</think>So.", write_as="conversation")
    assert records(tmp_path / "a/out")[0]["messages"] == turns * 2
    assert records(tmp_path / "b/out")[0]["messages"] == [turns[0], turns[1] | {"reasoning_content": "Hm."}]
    assert trained_on(SFT, [tmp_path / "a/out", tmp_path / "b/out"], base_model, tmp_path)["written"] == 8


def test_rejection_sampling_keeps_the_right_answers(tmp_path):
    def answer(body):
        solutions = {row["prompt"]: row["solution"] for row in records(tmp_path / "tasks")}
        return solutions[last_turn(body)] if body["seed"] % 2 else "I would rather not."

    with FakeServer(answer) as server:
        variables = [f"{name}={value}" for name, value in (server.flags | {"count": 12, "samples": 3}).items()]
        run("tools/run", ROOT / "tools/recipes/rejection-sampling.toml", output=tmp_path, set=variables)
    answers, tasks = records(tmp_path / "answers"), records(tmp_path / "tasks")
    assert answers[0].keys() == {*tasks[0], "completion", "metadata"} and answers[0]["id"] == f"{tasks[0]['id']}/0/0"
    right = [row for row in answers if row["metadata"]["sampling"]["seed"] % 2]
    kept = records(tmp_path / "conversations")
    assert 0 < len(right) < 36 and ids(kept) == ids(right)
    assert [turn["content"] for turn in kept[0]["messages"]] == [right[0]["prompt"], right[0]["solution"].strip()]


def test_the_gym_sees_reasoning_that_was_kept_apart(tmp_path):
    run("alignment/gym/generate", language="en", count=2, task="addition", thinking=True, output=tmp_path / "tasks")
    solutions = {row["prompt"]: row["solution"] for row in records(tmp_path / "tasks")}
    generated(tmp_path, records(tmp_path / "tasks"), lambda body: solutions[last_turn(body)])
    run("alignment/gym/score", input=tmp_path / "out", output=tmp_path / "scored", workers=1)
    assert [(row["reward"], "think>" in row["completion"]) for row in records(tmp_path / "scored")] == [(1, False)] * 2


# The constitutional workflow


def reviser(body):
    """Answers A, criticises X as C(X), and revises X to X+."""
    turns = [turn["content"] for turn in body["messages"]]
    if turns[1] == "cut" and len(turns) == 4:
        return completion("C(", "length")
    return {2: "A", 4: f"C({turns[2:3]})", 6: "".join(turns[2:3]) + "+" * (turns[1] != "fine")}[len(turns)]


def test_answers_are_criticised_and_revised_into_data_for_sft_and_dpo(base_model, tmp_path):
    rows = [{"id": name, "prompt": name} for name in ("why {x}", "how", "fine", "cut", "long " * 50)]
    constitution = write(tmp_path / "rules.txt", "Sé {breve}.\r\nSé claro.\r\n".encode("utf-16"))
    flags = {"constitution": constitution, "rounds": 2, "samples": 2, "max_input_tokens": 40}
    requests = generated(tmp_path, rows, reviser, CONSTITUTIONAL, **flags)
    assert {body["messages"][0]["content"] for body in requests} == {"Sé {breve}.\nSé claro."}
    assert len({body["seed"] for body in requests}) == len(requests) == 3 * 2 * 5 + 2 * 2
    first = records(tmp_path / "out")[0]
    question, final = [{"role": "user", "content": "why {x}"}], [{"role": "assistant", "content": "A++"}]
    assert first["messages"] == question + final
    history = {"first_answer": "A", "critiques": ["C(['A'])", "C(['A+'])"], "revisions": ["A+", "A++"]}
    assert (history | {"final_answer": "A++", "prompt_tokens": 35}).items() <= first["metadata"].items()
    pairs = records(tmp_path / "out", "pairs")
    assert ids(pairs) == ["why {x}/0/0", "why {x}/0/1", "how/0/0", "how/0/1"]
    assert (pairs[0]["prompt"], pairs[0]["chosen"], pairs[0]["rejected"][0]["content"]) == (question, final, "A")
    assert list(reasons(tmp_path).values()) == ["cut_off", "cut_off", "too_long"]
    assert trained_on(SFT, tmp_path / "out", base_model, tmp_path / "sft")["written"] == 6
    assert trained_on(DPO, tmp_path / "out/pairs", base_model, tmp_path / "dpo")["written"] == 4


def test_without_rounds_the_first_answer_is_final(tmp_path):
    assert (
        len(generated(tmp_path, [{"text": "why"}], reviser, CONSTITUTIONAL, constitution=CONSTITUTION, rounds=0)) == 1
    )
    assert records(tmp_path / "out")[0]["messages"][1]["content"] == "A" and not (tmp_path / "out/pairs").exists()


def test_a_failed_revision_is_retried_without_its_answer_and_critique(tmp_path):
    flags = {"script": CONSTITUTIONAL, "constitution": CONSTITUTION, "retries": 0}
    generated(tmp_path, [{"text": "why"}], lambda body: error(500) if body["messages"][4:] else "A", **flags)
    assert list(reasons(tmp_path).values()) == ["failed"]
    assert len(generated(tmp_path, [{"text": "why"}], reviser, retry_failed=True, **flags)) == 1
    assert len(records(tmp_path / "out", "pairs")) == 1 and not reasons(tmp_path)


# A real server


def test_both_scripts_run_on_a_real_server_with_a_real_model(full, tmp_path, monkeypatch):
    """generate.py starts the transformers server. While that runs, constitutional.py uses it as an endpoint."""
    from llm_foundry.shared.models.files import resolve_model_folder
    from llm_foundry.shared.serving import supervisor
    from llm_foundry.shared.utils.errors import UserError

    try:
        folder = resolve_model_folder(SMOL)
    except UserError as problem:
        pytest.skip(str(problem))
    monkeypatch.setattr(commands, "find_vllm_python", lambda: None)
    rows = [{"id": "paris", "text": "What is the capital of France? Answer in one word."}]
    rows += [{"id": "essay", "text": "Write a long essay about the sea."}]
    end, constitution = supervisor.ServerProcess.close, write(tmp_path / "rules.txt", b"Answer in one short sentence.")

    def use_and_end(server):
        try:
            words = [sys.executable, ROOT / f"{CONSTITUTIONAL}.py", "--input", write(tmp_path / "one.jsonl", rows[:1])]
            words += ["--output", tmp_path / "revised", "--constitution", constitution, "--model", folder]
            words += ["--endpoint", f"{server.url}/v1", "--max-new-tokens", 300 if full else 40]
            words += ["--critique-prompt", "Is that right? Say yes or no.", "--revision-prompt", rows[0]["text"]]
            monkeypatch.setenv("OPENAI_API_KEY", server._api_key)
            supervisor.subprocess.run(list(map(str, words)), check=True)
        finally:
            end(server)

    monkeypatch.setattr(supervisor.ServerProcess, "close", use_and_end)
    flags = {"model": SMOL, "max_new_tokens": 16, "samples": 2, "temperature": 1.0}
    run(GENERATE, input=write(tmp_path / "in.jsonl", rows), output=tmp_path / "out", **flags)
    kept, cut = records(tmp_path / "out"), records(tmp_path / "out", "rejected")
    assert any("Paris" in row["text"] for row in kept)
    assert [(row["metadata"]["reason"], row["metadata"]["completion_tokens"]) for row in cut[-2:]] == [
        ("cut_off", 16)
    ] * 2
    assert cut[-1]["text"] != cut[-2]["text"]
    # So small a model may not end its critique in time.
    (revised,) = records(tmp_path / "revised") + records(tmp_path / "revised", "rejected")
    assert revised["metadata"]["critiques"][0]
    assert "Paris" in revised["metadata"]["first_answer"] and revised["metadata"]["sampling"]["top_k"] == 20


if __name__ == "__main__":
    main(__file__)
