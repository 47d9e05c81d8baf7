"""Each benchmark in a small form. Speeds are theirs to report, and are never asserted here."""

import json
import os
import subprocess

import pytest

from helpers import command, documents, main, write


def report(name, *words, **flags):
    python, script, *rest = command(f"tools/benchmarks/{name}", **flags)
    result = subprocess.run([python, script, *words, *rest], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.full
def test_a_derived_word_list_is_measured_on_a_planted_neighbour(tmp_path):
    from web_helpers import natural

    train, test = (
        [write(tmp_path / f"{name}{seed}.txt", natural(name, seed, 900).encode()) for name in ("pt", "es")]
        for seed in (0, 1)
    )
    kept = report("precision", language="pt", train=train, test=test)["kept_ours"]
    assert (kept["own 50"], kept["planted 50"]) == (1, 0)


@pytest.mark.full
@pytest.mark.parametrize("measure", ["exact", "passages"])
def test_deduplication_is_measured_against_datatrove(measure):
    found = report("deduplication", measure, documents=300)
    assert found["ours"]["documents"] == 200 and found["stock_with_zlib"]["ratio"] > 0


@pytest.mark.full
def test_the_trainer_needs_less_memory_than_its_peers_and_learns_as_they_do():
    """torchtitan and OLMo-core take part where TORCHTITAN_PYTHON and OLMO_CORE_PYTHON name their environments."""
    pythons = {name: os.environ.get(name.upper()) for name in ("torchtitan_python", "olmo_core_python")}
    found = report("trainer", steps=1, turns=1, **pythons)
    assert len(found["ours_over"]) == 1 + sum(map(bool, pythons.values()))
    assert found["ours_over"]["Trainer"]["peak_mebibytes"] <= 0.7
    for peer in found["ours_over"]:
        assert found[peer]["last_loss"] == pytest.approx(found["ours"]["last_loss"], abs=0.25)
        assert found[peer]["last_loss"] < 10.2  # it begins at 10.4


@pytest.mark.full
def test_selection_is_measured_beside_the_length_alone(tmp_path):
    from test_selection import WORDS, made_up

    good = write(tmp_path / "good.jsonl", made_up("good", 150, WORDS[:20]))
    pages = write(tmp_path / "pages.jsonl", made_up("pages", 150, length=(100, 200)))
    found = report("selection", positives=good, input=pages, examples=100, megabytes=1)
    assert found["length"] == pytest.approx({"auc": 1, "auc_like_lengths": 0.5}, abs=0.02)
    assert found["ours"]["auc_like_lengths"] > 0.9


@pytest.mark.full
def test_decoding_is_measured_against_generate(tmp_path):
    from chat_helpers import make_tokenizer
    from model_helpers import saved_model

    found = report("decoding", model=saved_model(tmp_path, make_tokenizer("")), batch_size=4, max_new_tokens=4)
    assert found.keys() == {"ours", "generate_batched", "generate_alone_in_float32", "ratio"}


@pytest.mark.full
def test_resuming_deep_into_a_large_index_needs_little_memory():
    found = report("checkpoints", ranks=1, shards=10, layers=1)
    assert found["resuming"]["tokens"] == 10**9
    assert found["resuming"]["peak_mebibytes"] < 2048
    assert found["saving"]["checkpoint_mebibytes"] > 3 * 4 * 4  # weights and two moments


@pytest.mark.full
def test_the_tokenization_benchmark_packs_as_fully_as_trl(prepared, tmp_path):
    source, items = (write(tmp_path / f"{name}.jsonl.gz", documents(60, name, 3)) for name in ("text", "items"))
    found = report("tokenization", input=source, tokenizer=prepared / "tok", against=items, copies=2, lengths=10_000)
    assert found["packing"]["fill"]["ours"] >= found["packing"]["fill"]["trl"] - 1e-9
    assert found["packing_at_scale"]["fill"] > 0.995


@pytest.mark.full
def test_generation_sends_each_row_once_and_again_for_each_failure():
    found = report("synthetic", rows=48, latency=0.01)
    assert (found["ours"]["requests"], found["ours_at_ten_times"]["requests"]) == (49, 499)


@pytest.mark.full
def test_rates_are_swept_at_each_width_and_a_planned_config_is_compared(tmp_path):
    source = write(tmp_path / "a.jsonl", documents(50))
    found = report("hyperparameters", input=source, check="width", steps=6, widths=[16, 32], rates=[1e-9, 1e-2])
    assert [sweep["best_rate"] for sweep in found.values()] == [1e-2] * 3
    assert found["width 32"] != found["width 32 without base_width"]
    losses = report("hyperparameters", input=source, check="epochs", width=16, percent=10, seeds=1)["loss_by_seed"]
    assert len({loss for (loss,) in losses.values()}) == 4


if __name__ == "__main__":
    main(__file__)
