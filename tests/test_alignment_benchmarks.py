"""The benchmarks of post-training: small forms that must run, and the full ones with their targets."""

import json

import pytest

from llm_foundry.tools.benchmarks import post_training

from alignment_helpers import chats, pairs
from helpers import CORPUS, documents, main, needs_corpus, run, write


def report(name, **flags):
    printed = run(f"tools/benchmarks/{name}", **flags)
    return json.loads(printed[printed.rindex("\n{\n") :])


@pytest.mark.full
def test_the_grpo_benchmark_tests_on_prompts_that_it_never_trains_on():
    found = report("grpo", steps=1, warm_up=2, count=160)
    assert found["also_in_training"] == 0 < found["test_prompts"]
    assert found["pass_rates"]["best_constant_reply"] >= 10  # the commonest of ten digits


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_grpo_teaches_more_than_the_format():
    rates = report("grpo")["pass_rates"]
    assert rates.pop("grpo") >= 15 + max(rates.values())


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_distillation_needs_a_fifth_of_the_completions_of_grpo():
    found = report("distill")
    needed = found["grpo"]["completions_to_target"] or found["grpo"]["completions"]
    assert found["distill"]["completions_to_target"] <= needed / 5 and found["before"] < 20


def assert_each_method_learns(found):
    assert found["sft"]["loss"]["held_out_after"] < found["sft"]["loss"]["held_out_before"]
    assert found["dpo"]["margin"]["training"] > found["dpo"]["margin"]["held_out_before"] == 0
    assert found["reward"]["accuracy"]["training"] > 0.9


def test_each_method_learns_made_up_records(tmp_path, monkeypatch):
    monkeypatch.setattr(post_training, "MAX_NEW_TOKENS", 8)
    files = {"text": documents(10), "chats": chats(24), "pairs": pairs(24)}
    files = {name: write(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items()}
    assert_each_method_learns(report("post_training", **files, steps=1, epochs=1))


@pytest.mark.full
@pytest.mark.timeout(1800)
@needs_corpus
def test_each_method_learns_real_conversations():
    files = {"text": "text/eng_ewt", "chats": "chat/sft", "pairs": "chat/preference"}
    found = report("post_training", **{name: CORPUS / f"{path}.jsonl.gz" for name, path in files.items()})
    print(json.dumps(found))
    assert_each_method_learns(found)
    assert int(found["stops"]["sft"].split()[0]) > 10 > int(found["stops"]["base"].split()[0])


if __name__ == "__main__":
    main(__file__)
