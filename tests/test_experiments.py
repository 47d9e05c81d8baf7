"""Experiments: which steps their runs share, how they fail and continue, and real tiny ablations."""

import gzip
import json
import random
import re
import shutil
import signal
from collections import Counter

import psutil
import pytest

from llm_foundry.distributed.run_config import resolve_config
from llm_foundry.tools.curves.history import RunHistory
from llm_foundry.tools.experiments.definition import Experiment
from llm_foundry.tools.experiments.page import _make_curves
from llm_foundry.tools.experiments.results import RunResult
from llm_foundry.tools.experiments.sharing import SharedSteps

import forkserver
from helpers import (
    BPE,
    ROOT,
    call,
    corpus_texts,
    cut_short,
    documents,
    is_alive,
    jsonl,
    main,
    needs_corpus,
    read_jsonl,
    records,
    refused,
    run,
    wait_for,
    write,
)
from training_helpers import LLAMA, TRAINING

EXPERIMENT, STATUS = "tools/experiment", "tools/status"
CHEAP = """
[variables]
input = ""
sample = 0.3
seed = 0
gpus = 0

[steps.text]
script = "data/formatting/convert.py"
flags = { input = "${input}", workers = 1 }
resources = { cpus = 1, memory = "1G" }

[steps.drawn]
script = "data/formatting/convert.py"
flags = { input = "${text}", sample = "${sample}", seed = "${seed}", workers = 1 }
resources = { cpus = 1, memory = "1G", gpus = "${gpus}" }
"""


def write_experiment(folder, **keys):
    return write(folder / "experiment.json", json.dumps(keys).encode())


def cheap(folder, names="ab", seeds=(0, 1), **keys):
    """The words of an experiment whose variants each draw from their own file."""
    write(folder / "cheap.toml", CHEAP.encode())
    for name in names:
        write(folder / f"{name}.jsonl.gz", gzip.compress(jsonl(documents(20, name)), mtime=0))
    variants = {name: {"input": f"${{here}}/{name}.jsonl.gz"} for name in names}
    path = write_experiment(folder, recipe="cheap.toml", seeds=seeds, variants=variants, **keys)
    return [path, "--output", folder / "out"]


def ablation(folder, variants, seeds=(0,), **variables):
    config = write(folder / "tiny.json", json.dumps({"model": LLAMA, "training": TRAINING}).encode())
    held_out = write(folder / "held-out.jsonl", documents(8, "held", 2))
    variables = {"benchmarks": str(held_out), "config": str(config), "steps": 3, "seq_len": 32} | variables
    path = write_experiment(folder, recipe="ablation", seeds=seeds, variables=variables, variants=variants)
    return [path, "--output", folder / "out"]


def finished(output):
    """When each step's manifest was written."""
    return {path.parts[-3]: path.stat().st_mtime_ns for path in output.glob("steps/*/*/manifest.json")}


def kinds(names):
    return Counter(name.rpartition("-")[0] for name in names)


def steps_of(words):
    return SharedSteps.of(Experiment.read(words[0]), words[2]).steps


def test_runs_share_steps_and_only_what_is_new_runs_even_after_a_move(tmp_path):
    run(EXPERIMENT, *cheap(tmp_path / "old"))
    before = finished(tmp_path / "old/out")
    assert kinds(before) == {"text": 2, "drawn": 4}

    shutil.move(tmp_path / "old", folder := tmp_path / "it's 100% new")
    words = cheap(folder, "cba", seeds=[2, 0, 1], baseline="a")
    assert "9 runs, with 6 of 12 steps to do" in run(EXPERIMENT, *words, dry_run=True)
    assert "9 of 9 runs are finished" in run(EXPERIMENT, *words, runs_per_node=2)
    after = finished(folder / "out")
    assert before.items() <= after.items() and kinds(after) == {"text": 3, "drawn": 9}
    run("tools/run", folder / "cheap.toml", output=tmp_path / "alone", set=[f"input={folder}/b.jsonl.gz", "seed=2"])
    assert records(folder / "out/runs/b/seed-2/drawn") == records(tmp_path / "alone/drawn")
    assert records(folder / "out/runs/b/seed-2/drawn") != records(folder / "out/runs/b/seed-1/drawn")

    write(folder / "b.jsonl.gz", documents(20, "changed"))
    assert re.search(r"--overwrite would replace.*\n  text-\w+ \(b\):", call(EXPERIMENT, *words)[1])
    run(EXPERIMENT, *words, overwrite=True)
    assert kinds(dict(finished(folder / "out").items() - after.items())) == {"text": 1, "drawn": 3}


def test_a_failed_run_leaves_the_others_and_status_shows_the_grid(tmp_path):
    words = cheap(tmp_path, "abc", sizes={"small": {"sample": 0.2}, "large": {"sample": 0.9}})
    repair = cut_short(tmp_path / "b.jsonl.gz")
    assert call(EXPERIMENT, *words)[0] == 1
    status = run(STATUS, words[2])
    assert re.search(r"seed 0 +seed 1\na at small +finished +finished\nb at small +failed: text +failed: text", status)
    assert "8 of 12 runs are finished" in status and "b.jsonl.gz is cut short" in status
    assert (
        len(records(words[2] / "runs/c/small/seed-1/drawn")) < 10 < len(records(words[2] / "runs/c/large/seed-1/drawn"))
    )
    assert "b at large, seed 1" in (words[2] / "report.html").read_text()
    repair()
    assert "12 of 12 runs" in run(EXPERIMENT, *words)


@pytest.mark.full
def test_a_killed_step_costs_its_own_run_and_a_signal_stops_all_with_a_checkpoint(prepared, tmp_path):
    config = write(tmp_path / "tiny.json", json.dumps({"model": LLAMA, "training": TRAINING}).encode())
    flags = {"config": str(config), "datasets": str(prepared / "train"), "checkpoint": "${output}/checkpoints"}
    steps = {"model": {"script": "distributed/train.py", "flags": flags | {"set": "training.max_steps=1000000"}}}
    write(tmp_path / "endless.json", json.dumps({"steps": steps}).encode())
    path, output = (
        write_experiment(tmp_path, recipe="endless.json", seeds=[0, 1, 2], variants={"a": {}}),
        tmp_path / "out",
    )
    process = forkserver.python(ROOT / f"{EXPERIMENT}.py", path, "--output", output)

    def await_worker(seed):
        metrics = output / f"runs/a/seed-{seed}/model/metrics.jsonl"
        assert wait_for(lambda: metrics.exists() and metrics.stat().st_size, process), process.communicate()[0]
        return next(child for child in psutil.Process(process.pid).children() if "spawn_main" in str(child.cmdline()))

    await_worker(0).kill()
    worker = await_worker(1)
    process.send_signal(signal.SIGTERM)
    printed = process.communicate()[0]
    assert process.returncode == 75 and not is_alive(worker.pid), printed
    assert list(output.glob("runs/a/seed-1/checkpoints/step-*"))
    status = run(STATUS, output)
    assert re.search(r"a +failed: model +stopped: model +waiting", status) and "perhaps for lack of memory" in status


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"recipe": "ablaton"}, "Did you mean 'ablation'?"),
        ({"baseline": "A1"}, "the baseline 'A1' is no variant"),
        ({"seeds": [0, 0]}, "seeds must be different"),
        ({"seeds": 3}, "seeds must be a list"),
        ({"seeds": list(range(1001))}, "2,002 runs, and the limit is 2,000"),
        ({"seed": [1]}, "Did you mean 'seeds'?"),
        ({"variants": {}}, "has no variants"),
        ({"variants": {"a": "text"}}, "as [variants.NAME]"),
        ({"variants": {"a": {"inptu": "x"}}}, "[variants.a]: unknown key 'inptu'. Did you mean 'input'?"),
        ({"variants": {"lr-0": {"001": {}}}}, "Put a name with a dot in quotes"),
        ({"variants": {"a": {}}}, "the variable 'input' is required. Set it there, or under [variables]."),
        ({"variants": {"a": {"input": "missing.jsonl"}}}, "missing.jsonl"),
        ({"variables": {"seed": 1}}, "a run's seed comes from 'seeds'"),
        ({"sizes": {"s": {"input": "x"}}}, "[sizes.s] and [variants.a] both set 'input'"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(keys, message, tmp_path):
    words = cheap(tmp_path)
    write_experiment(tmp_path, **json.loads(words[0].read_text()) | keys)
    assert message in refused(EXPERIMENT, *words)
    assert not (words[2] / "steps").exists()


def test_a_folder_with_other_scores_is_refused(tmp_path):
    words = cheap(tmp_path)
    write(words[2] / "scores.jsonl", b"theirs")
    assert "no experiment wrote" in refused(EXPERIMENT, *words)
    assert "holds no experiment" in refused(EXPERIMENT, output=words[2], report_only=True)


def test_a_recipe_without_a_seed_gives_it_to_its_trainer_and_keeps_a_report_for_each_run(tmp_path):
    variants = {"a": {}, "../b:0-1": {"seq_len": 64}}
    path = write_experiment(tmp_path, recipe="quickstart", seeds=[3, 4], variables={"input": "raw"}, variants=variants)
    steps = steps_of([path, "--output", tmp_path])
    shared = {"clean": 1, "unique": 1, "tokenizer": 1, "tokens": 1, "split": 1}
    assert kinds(steps) == shared | {"packed-train": 2, "packed-validation": 2, "model": 4, "report": 4}
    commands = [step.script.parser().parse(step.argv) for step in steps.values()]
    trainers = [args for args in commands if args.script == "distributed/train.py"]
    assert [args.seed for args in trainers] == [3, 3, 4, 4] and len({args.checkpoint for args in trainers}) == 4
    assert {args.input.parents[1] for args in commands if args.script == "tools/report.py"} == {tmp_path / "runs"}


def test_the_trainers_settings_of_all_runs_a_size_and_a_variant_add_up(tmp_path):
    variables = {"input": "a", "set": ["training.learning_rate=0.5", "training.weight_decay=0.25"]}
    keys = {"sizes": {"s": {"set": "training.warmup_steps=7"}}}
    keys["variants"] = {"base": {}, "decayed": {"set": ["training.weight_decay=2"]}}
    path = write_experiment(tmp_path, recipe="ablation", variables=variables, **keys)
    trainers = [step for name, step in steps_of([path, "--output", tmp_path]).items() if name.startswith("trained")]
    found = [resolve_config(step.script.parser().parse(step.argv)).training for step in trainers]
    assert [(it.learning_rate, it.warmup_steps, it.weight_decay) for it in found] == [(0.5, 7, 0.25), (0.5, 7, 2)]


def test_the_tokenizer_and_the_held_out_text_are_the_baselines_unless_a_variant_asks(tmp_path):
    variants = {"other": {"input": "b"}, "own": {"input": "b", "tokenizer_input": "${clean}"}, "base": {"input": "a"}}
    variants |= {"given": {"input": "b", "tokenizer": "tok"}, "continued": {"input": "b", "model": "model"}}
    variants |= {"both": {"input": "b", "model": "model", "tokenizer": "tok"}, "wet": {"input": "a", "rehydrate": True}}
    path = write_experiment(tmp_path, recipe="ablation", seeds=[0, 1], baseline="base", variants=variants)
    shared = SharedSteps.of(Experiment.read(path), tmp_path)
    by_kind = {run.variant: {name.rpartition("-")[0]: name for name in run.steps} for run in shared.runs}
    assert (
        kinds(shared.steps).items() >= {"held-out": 1, "clean": 2, "bpe": 2, "transplanted": 1, "trained": 14}.items()
    )
    assert by_kind["other"]["bpe"] == by_kind["base"]["bpe"] != by_kind["own"]["bpe"]
    assert shared.steps[by_kind["other"]["bpe"]].after == {by_kind["base"]["clean"]}
    assert "a" in shared.steps[by_kind["other"]["held-out"]].argv
    assert by_kind["wet"]["tokens-text"] == by_kind["base"]["tokens-text"]
    assert "--rehydrate" in shared.steps[by_kind["wet"]["packed-text"]].argv
    assert "bpe" not in by_kind["given"].keys() | by_kind["continued"].keys()
    assert "model.name_or_path=model" in shared.steps[by_kind["continued"]["trained"]].argv


def test_a_name_is_the_same_however_its_accents_are_stored(tmp_path):
    whole, split = "caf\xe9", "cafe\u0301"
    for name, baseline in ((whole, split), (split, whole)):
        path = write_experiment(tmp_path, recipe="ablation", baseline=baseline, variants={"a": {}, name: {}})
        assert [variant for *_, variant in Experiment.read(path).list_runs()] == [whole, "a"]
    path = write_experiment(tmp_path, recipe="ablation", variants={whole: {}, split: {}})
    assert "is there twice" in refused(EXPERIMENT, path, output=tmp_path / "out")


def test_validation_curves_share_a_chart_only_on_the_same_text(tmp_path):
    variants = {"base": {}, "tokens": {"vocab_size": 400}, "text": {"validation": "other.jsonl"}}
    words = ablation(tmp_path, variants, input="a.jsonl", validation="held.jsonl")
    runs = SharedSteps.of(Experiment.read(words[0]), words[2]).runs
    history = RunHistory("", tmp_path, {"eval_bits_per_byte": {1: 3.0, 2: 2.0}}, {})
    rows = {(each.variant, None): [RunResult(each, "finished", history=history)] for each in runs}

    def draw():
        (charts,) = _make_curves("base", rows).values()
        return {chart.title: [line.label for line in chart.lines] for chart in charts}

    assert draw() == {"tokens": ["tokens", "base"], "text, on other text than base": ["text"]}
    del rows["tokens", None]
    assert draw() == {"base": ["base"], "text, on other text than base": ["text"]}


@pytest.mark.parametrize(
    ("setting", "is_transplanted", "message"),
    [("hidden_size=128", False, "the shape"), ("num_hidden_layers=9", True, "which the weights lack")],
)
def test_a_config_that_does_not_fit_the_model_is_refused_before_anything_runs(
    setting, is_transplanted, message, base_model, prepared, tmp_path
):
    config = write(tmp_path / "continued.json", json.dumps({"training": TRAINING}).encode())
    given = {"input": str(prepared / "raw"), "model": str(base_model), "config": str(config)}
    given |= {"tokenizer": str(prepared / "tok")} if is_transplanted else {}
    variants = {"fits": {"set": "model.rope_theta=1e6"}, "clashes": {"set": f"model.{setting}"}}
    printed = refused(EXPERIMENT, *ablation(tmp_path, variants, **given))
    assert "(clashes, seed 0)" in printed and message in printed and not (tmp_path / "out/steps").exists()


def test_a_dry_run_has_the_hours_of_plan_py_and_packs_runs_onto_nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_FOUNDRY_ACCOUNT", "ours")
    variants = {name: {"input": str(write(tmp_path / f"{name}.jsonl", documents(3, name)))} for name in "ab"}
    path = write_experiment(tmp_path, recipe="ablation", seeds=[0, 1, 2], variants=variants)
    flags = {"output": tmp_path / "out", "executor": "slurm", "cluster": "jupiter", "dry_run": True}
    printed = run(EXPERIMENT, path, runs_per_node=4, **flags)
    same = {"cluster": "jupiter", "nodes": 1, "gpus": 1, "seq_len": 2048, "set": "model.vocab_size=8192", "json": True}
    plan = json.loads(run("distributed/plan", config=ROOT / "distributed/configs/llama-50m.toml", **same))
    hours = max(plan["estimates"]["as_configured"]["gpu_hours"])
    assert hours > 0.3 and float(re.search(r"about (\S+) GPU hours", printed)[1]) == pytest.approx(6 * hours, abs=0.04)
    jobs = dict(re.findall(r"# ---- ([\w-]+)(.*?)(?=# ----|\Z)", printed, re.DOTALL))
    assert [re.search(r"gpu:(\w+:)?(\d)", jobs[name])[2] for name in ("node-1", "node-2")] == ["4", "2"]
    assert not any(name.startswith(("trained", "scores")) for name in jobs) and "node-2" in jobs["report"]
    assert not (tmp_path / "out").exists()


def test_an_ablation_scores_all_variants_on_the_same_bytes_and_trains_none_on_them(base_model, tmp_path):
    text = write(tmp_path / "text.jsonl", [*documents(30), *documents(8, "held", 2)])
    continued = write(tmp_path / "continued.json", json.dumps({"training": TRAINING}).encode())
    variants = {"small": {}, "<b>large": {"vocab_size": 400}}
    variants["continued"] = {"model": str(base_model), "config": str(continued)}
    variants["wild"] = {"set": "training.learning_rate=1e30"}
    words = ablation(tmp_path, variants, input=str(text), vocab_size=320, steps=8)
    assert call(EXPERIMENT, *words)[0] == 1
    assert re.search(r"continued +finished\nwild +failed: trained", run(STATUS, words[2]))
    assert [row["id"] for row in records(words[2] / "runs/small/seed-0/clean")] == [f"doc-{n}" for n in range(30)]
    scores = [row for row in read_jsonl(words[2] / "scores.jsonl") if row["metric"] == "bits_per_byte"]
    assert [(row["variant"], row["seed"], row["task"]) for row in scores] == [
        (name, 0, "held-out") for name in variants if name != "wild"
    ]
    assert max(row["tokens"] for row in scores) < 1.02 * min(row["tokens"] for row in scores)
    sizes = [
        [item["values"]["bits_per_byte"][1] for item in read_jsonl(path)]
        for path in words[2].glob("steps/*/*/*/*.jsonl.gz")
        if path.parent.name == "results"
    ]
    assert len(sizes) == 3 and sizes[0] == sizes[1] == sizes[2]
    verdicts = read_jsonl(words[2] / "verdicts.jsonl")
    assert [(row["verdict"], row["low"], row["notes"]) for row in verdicts] == 2 * [
        ("undecided", None, ["one seed gives no verdict"])
    ]
    assert verdicts[0]["difference"] == pytest.approx(scores[1]["value"] - scores[0]["value"])
    assert "Training loss" in (words[2] / "report.html").read_text()


@needs_corpus
@pytest.mark.full
def test_clean_text_beats_shuffled_words_and_a_repeated_tenth(tmp_path):
    rng, words = random.Random(0), " ".join(corpus_texts("por_machado")).split()
    passages = [" ".join(words[70 * at : 70 * at + 70]) for at in rng.sample(range(len(words) // 70), 700)]
    held_out, clean = passages[:200], passages[200:]
    shuffled = [" ".join(rng.sample(text.split(), len(text.split()))) for text in clean]
    texts = {"held": held_out, "clean": clean, "shuffled": shuffled, "repeated": clean[: len(clean) // 10] * 10}
    paths = {
        name: str(write(tmp_path / f"{name}.jsonl", [{"text": text} for text in own])) for name, own in texts.items()
    }
    model = LLAMA | {"hidden_size": 64, "intermediate_size": 128, "tie_word_embeddings": True}
    training = {"per_device_train_batch_size": 8, "learning_rate": 6e-3, "warmup_steps": 20, "eval_steps": 50}
    config = write(tmp_path / "model.json", json.dumps({"model": model, "training": training}).encode())
    held = paths.pop("held")
    variables = {"benchmarks": held, "validation": held, "config": str(config), "steps": 300, "seq_len": 128}
    variants = {name: {"input": path} for name, path in paths.items()}
    print(run(EXPERIMENT, *ablation(tmp_path, variants, [0, 1, 2, 3, 4], vocab_size=1024, **variables)))
    verdicts = read_jsonl(tmp_path / "out/verdicts.jsonl")
    assert [(row["variant"], row["verdict"]) for row in verdicts] == [("shuffled", "worse"), ("repeated", "worse")]
    assert all(0 < row["low"] < row["difference"] < row["high"] and not row["notes"] for row in verdicts)


@pytest.mark.full
@pytest.mark.parametrize("per_node", [1, 3])
def test_a_grid_on_slurm_is_killed_midway_and_repeats_no_finished_step(cluster, per_node, tmp_path):
    words = [*cheap(tmp_path, "abcd", [0, 1, 2], variables={"gpus": 1}), "--executor", "slurm"]
    words += ["--runs-per-node", per_node]
    output = words[2]
    with cluster.paused():
        result = cluster.foundry(EXPERIMENT, *words)
        assert result.returncode == 0, result.stderr
        jobs = dict(re.findall(r"(\S+): job (\d+)", result.stderr))
        assert len(jobs) == 4 + 12 // per_node + 1
        assert "still in the queue" in cluster.foundry(EXPERIMENT, *words).stderr
        later = list(jobs.values())[-1 - 6 // per_node : -1]
        cluster.ask("scontrol", "hold", ",".join(later))  # so that the grid cannot outrun the kill
    cluster.until(lambda: kinds(finished(output))["drawn"] >= 2)
    assert cluster.foundry("tools/cancel", output).returncode == 0
    cluster.drain()
    before = finished(output)
    assert 2 <= kinds(before)["drawn"] <= 6
    assert f"foundry experiment {words[0]} --output" in cluster.foundry(STATUS, output).stdout
    result = cluster.foundry(EXPERIMENT, *words, "--wait")
    assert "12 of 12 runs are finished" in result.stdout, result.stdout + result.stderr
    assert not before.keys() & set(re.findall(r"(\S+): job \d+", result.stderr))
    assert before.items() < finished(output).items() and "12 of 12" in (output / "report.html").read_text()
    print(f"{len(before)} of 16 steps were finished at the kill")


@pytest.mark.full
@pytest.mark.parametrize("per_node", [1, 4])
def test_on_slurm_a_failed_run_leaves_the_others_and_the_report(cluster, per_node, tmp_path):
    words = cheap(tmp_path, variables={"gpus": 1})
    cut_short(tmp_path / "a.jsonl.gz")
    result = cluster.foundry(EXPERIMENT, *words, "--executor", "slurm", "--wait", "--runs-per-node", per_node)
    assert result.returncode == 1
    assert re.search(r"a +failed: text +failed: text\nb +finished +finished", result.stdout), result.stdout
    assert "2 of 4" in (words[2] / "report.html").read_text()


@pytest.mark.full
def test_an_ablation_shares_a_node_after_arrays_and_gives_a_model_another_tokenizer(cluster, base_model, tmp_path):
    text = write(tmp_path / "text.jsonl", documents(30))
    run(BPE, input=text, output=tmp_path / "tok", vocab_size=350)
    config = write(tmp_path / "continued.json", json.dumps({"training": TRAINING}).encode())
    variants = {"own": {}, "new": {"tokenizer": str(tmp_path / "tok")}}
    words = ablation(tmp_path, variants, input=str(text), model=str(base_model), config=str(config), tasks=1)
    result = cluster.foundry(EXPERIMENT, *words, "--executor", "slurm", "--wait", "--runs-per-node", 2)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads((words[2] / "runs/new/seed-0/trained/config.json").read_text())["vocab_size"] == 350
    assert [row["variant"] for row in read_jsonl(words[2] / "verdicts.jsonl")] == ["new"]


if __name__ == "__main__":
    main(__file__)
