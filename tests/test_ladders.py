"""Ladders: the fit on simulated losses, the steps that rungs share, and a real tiny ladder."""

import json
import re
from dataclasses import asdict, replace
from itertools import product

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from llm_foundry.shared.tokens.dataset import open_dataset
from llm_foundry.shared.training.scaling_law import PUBLISHED_LAW, ScalingLaw, read_ladder
from llm_foundry.tools.experiments.definition import Experiment
from llm_foundry.tools.experiments.ladder.fit import LadderPoint
from llm_foundry.tools.experiments.ladder.forecast import LadderResult
from llm_foundry.tools.experiments.ladder.settings import ForecastTarget
from llm_foundry.tools.experiments.ladder.steps import share_ladder

from helpers import ROOT, call, documents, main, manifest, read_jsonl, refused, run, write
from training_helpers import LLAMA, TRAINING, history, run_flags, weight_bytes

EXPERIMENT, TRAIN = "tools/experiment", "distributed/train"
LAW = ScalingLaw(E=1.7, A=300, alpha=0.31, B=2500, beta=0.38, rd_star=8, rn_star=9, gamma=0.8)
TEXT, TARGET = 10**11, ForecastTarget(10**9, 24 * 10**9)  # ten times the largest rung
SCHEDULE = {"lr_scheduler_type": "warmup_stable_decay", "warmup_steps": 1, "decay_ratio": 0.25}


def simulate(rng=None, correlation=0.8, subsets=(None,)):
    """Four sizes at four lengths. With `rng`, each run has 0.3% of noise, of which its stable phase gives a share."""
    points = []
    for size, subset in product((20, 50, 120, 300), subsets):
        shared = rng.normal() if rng else 0
        for billions in (1, 2, 4, 8):
            counts = size * 10**6, billions * 10**9, int(min(billions * 10**9, TEXT * (subset or 100) / 100))
            noise = 0.003 * (correlation**0.5 * shared + (1 - correlation) ** 0.5 * rng.normal()) if rng else 0
            loss = float(LAW.predict_loss(*counts) * np.exp(noise))
            points.append(LadderPoint(f"{size}-{billions}-{subset}", str(size), subset, 0, *counts, loss))
    return points


def test_the_law_is_recovered():
    result = LadderResult.of(simulate(subsets=(None, 0.5)), [ForecastTarget(10**9, 24 * 10**9, 2 * 10**9)], TEXT)
    assert asdict(result.law) == pytest.approx(asdict(LAW), rel=1e-3)
    assert result.forecasts[0].loss == pytest.approx(LAW.predict_loss(1e9, 24e9, 2e9), rel=1e-4)
    assert not result.notes and not result.forecasts[0].notes


def measure_coverage(ladders, correlation):
    rng, truth, covered = np.random.default_rng(0), LAW.predict_loss(TARGET.parameters, TARGET.tokens, TEXT), 0
    for _ in range(ladders):
        (forecast,) = LadderResult.of(simulate(rng, correlation), [TARGET], TEXT).forecasts
        covered += forecast.low < truth * np.exp(0.003 * rng.normal()) < forecast.high
    print(f"With a correlation of {correlation}, {covered} of {ladders} intervals cover the run")
    return covered / ladders


def test_the_interval_covers_about_as_often_as_it_says():
    assert 0.9 <= measure_coverage(100, 0.8) <= 0.99


@pytest.mark.full
@pytest.mark.parametrize(("correlation", "least"), [(0, 0.95), (0.8, 0.93), (0.95, 0.7)])
def test_the_coverage_at_other_correlations(correlation, least):
    assert measure_coverage(300, correlation) >= least


def test_the_largest_rung_is_left_out_of_its_own_check_and_its_error_widens_the_interval():
    points = simulate(subsets=(None, 0.5))
    points = [replace(each, loss=each.loss * 1.05) if each.rung.startswith("300-8") else each for each in points]
    result = LadderResult.of(points, [ForecastTarget(10**8, 3 * 10**9)], TEXT)
    assert result.held_out.rung == "300-8-None" and result.held_out.error == pytest.approx(1 / 1.05 - 1, abs=1e-4)
    assert result.forecasts[0].high / result.forecasts[0].loss > 1.0499
    assert "Longer training raised the loss of 300-8-0.5" in result.notes[-1]


def test_what_the_rungs_cannot_tell_is_said_and_widens_the_interval():
    targets = [TARGET, replace(TARGET, unique_tokens=10**9), ForecastTarget(70 * 10**9, 10**10)]
    result = LadderResult.of(simulate(np.random.default_rng(0)), targets, TEXT)
    near, repeated, far = result.forecasts
    assert "No rung reads its text twice" in result.notes[0]
    assert result.law.rd_star == pytest.approx(PUBLISHED_LAW.rd_star, rel=1e-3)
    assert not near.notes and "24.0 epochs and no rung more than 1.0" in repeated.notes[0]
    assert "233 times the most parameters" in far.notes[0] and "1/23 of the fewest tokens per" in far.notes[1]
    assert near.high / near.low < min(each.high / each.low for each in (repeated, far))


def write_ladder(folder, ladder=None, widths=(16, 24, 32), variables=None, **keys):
    """The words of a ladder on the ablation recipe."""
    config = write(folder / "tiny.json", json.dumps({"model": LLAMA, "training": TRAINING | SCHEDULE}).encode())
    given = {"input": str(write(folder / "text.jsonl", documents(30))), "config": str(config), "seq_len": 32}
    given |= {"validation": "${baseline.held-out}", "vocab_size": 320} | (variables or {})
    sizes = {f"w{width}": {"set": [f"model.hidden_size={width}"]} for width in widths}
    keys = {"recipe": "ablation", "variables": given, "sizes": sizes, "ladder": ladder or {"steps": [4, 8, 12]}} | keys
    return [write(folder / "experiment.json", json.dumps(keys).encode()), "--output", folder / "out"]


def test_more_lengths_at_the_end_change_no_step_and_go_on_from_the_nearest_stable_one(tmp_path):
    def share(*steps):
        words = write_ladder(tmp_path, {"steps": {"w16": steps, "w24": [4, 8, 12], "w32": [4, 8]}})
        return share_ladder(Experiment.read(words[0]), words[2])

    before, after = share(8, 16, 40), share(8, 16, 40, 20, 80)
    assert before.steps.items() < after.steps.items()
    chains = {run.size: re.findall(r"stable-(\d+)", " ".join(run.steps)) for run in after.runs}
    assert (chains["w16-20"], chains["w16-80"]) == (["6", "12", "15"], ["6", "12", "30", "60"])


def test_variants_validate_on_the_baselines_text_and_train_on_none_of_it(tmp_path):
    words = write_ladder(tmp_path, variants={"base": {}, "other": {"input": "other.jsonl"}})
    steps = share_ladder(Experiment.read(words[0]), words[2]).steps
    (held_out,) = [name for name in steps if name.startswith("held-out")]
    assert [step.after for name, step in steps.items() if name.startswith("clean")] == 2 * [{held_out}]
    assert sum(name.startswith("packed-validation") for name in steps) == 1


def test_a_dry_run_counts_a_shared_step_once(tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_FOUNDRY_ACCOUNT", "ours")
    variables = {"config": str(ROOT / "distributed/configs/llama-50m.toml"), "seq_len": 2048}
    sizes = {name: {"set": ["training.decay_ratio=0.1", f"training.logging_steps={name}"]} for name in "123"}
    words = write_ladder(tmp_path, {"steps": [10_000, 20_000, 40_000]}, variables=variables, sizes=sizes)
    printed = run(EXPERIMENT, *words, executor="slurm", cluster="jupiter", dry_run=True)
    same = {"cluster": "jupiter", "nodes": 1, "gpus": 1, "seq_len": 2048, "json": True}
    steps = ["model.vocab_size=320", f"training.max_steps={3 * (36_000 + 7_000)}"]
    plan = json.loads(run("distributed/plan", config=variables["config"], set=steps, **same))
    hours = float(re.search(r"about ([\d.]+) GPU hours", printed)[1])
    assert hours == pytest.approx(max(plan["estimates"]["as_configured"]["gpu_hours"]), rel=0.01)
    assert len(re.findall(r"# ---- stable-", printed)) == 9 and not words[2].exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"widths": (16, 24)}, "a fit needs 3 sizes"),
        ({"ladder": {"step": [4]}}, "Did you mean 'steps'?"),
        ({"ladder": {"steps": {"w16": [4, 8, 12]}}}, "the steps of 'w24' must be"),
        ({"ladder": {"steps": [2, 8, 12]}}, "a run of 2 steps has no room"),
        ({"ladder": {"steps": [4, 8, 12], "subsets": [100]}}, "subsets are percentages"),
        ({"ladder": {"steps": [4, 8, 12], "forecasts": [{"parameters": 1e9}]}}, "'tokens' is missing"),
        ({"ladder": {"steps": [4, 8, 12], "subsets": [10]}, "variables": {"rehydrate": True}}, "no subset of it"),
        ({"variables": {"set": "phases.1.steps=20"}}, "without [[phases]]"),
        ({"variables": {"validation": []}}, "a ladder fits the validation loss"),
        ({"sizes": {name: {"set": "training.lr_scheduler_type=cosine"} for name in "abc"}}, "not 'cosine'"),
        ({"sizes": {"a": {}, "b": {}, "c": {"vocab_size": 400}}}, "a-4 and c-4 validate on different rows"),
        ({"sizes": {"a": {}, "b": {"set": "training.eval_max_rows=3"}, "c": {}}}, "a-4 and b-4 validate on different"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(keys, message, tmp_path):
    words = write_ladder(tmp_path, **keys)
    assert message in refused(EXPERIMENT, *words)
    assert not words[2].exists()


def write_short_ladder(prepared, folder, **ladder):
    """A ladder whose recipe only packs and trains."""
    rows = {"script": "pack", "flags": {"input": str(prepared / "split/train"), "seq_len": 32}}
    flags = {"config": "${config}", "datasets": "${rows}", "validation": str(prepared / "validation"), "set": "${set}"}
    trained = {"script": "train", "flags": flags | {"checkpoint": "${output}/checkpoints"}}
    steps = {
        name: step | {"resources": {"cpus": 1, "memory": "2G"}} for name, step in (("rows", rows), ("model", trained))
    }
    steps["model"]["resources"]["gpus"] = 1
    variables = dict.fromkeys(["input", "config", "seq_len", "validation", "vocab_size", "set"], "")
    write(folder / "short.json", json.dumps({"variables": variables, "steps": steps}).encode())
    ladder = {"steps": {"w16": [4, 8, 12], "w24": [4, 8], "w32": [4, 8, 12]}} | ladder
    return write_ladder(folder, ladder, recipe="short.json")


def test_a_ladder_is_fitted_to_cooldowns_that_equal_unbroken_runs(prepared, tmp_path):
    words = write_short_ladder(prepared, tmp_path, forecasts=[{"parameters": 1e5, "tokens": 5000}])
    printed, out = run(EXPERIMENT, *words), words[2]
    assert "8 of 8 runs are finished" in run("tools/status", out)

    rung, unbroken = out / "runs/ladder/w32-12/seed-0", tmp_path / "unbroken"
    flags = run_flags(prepared, unbroken, **SCHEDULE, max_steps=12) | {"datasets": rung / "rows", "tokenizer": None}
    run(TRAIN, **{key: value for key, value in flags.items() if value})
    assert [stretch["first_step"] for stretch in manifest(rung / "model")["stretches"]] == [1, 4, 7, 10]
    assert weight_bytes(rung) == weight_bytes(unbroken) and history(rung)[-1] == history(unbroken)[-1]

    fitted, last = json.loads((out / "ladder.json").read_text()), history(unbroken)[-1]
    parameters = AutoModelForCausalLM.from_pretrained(unbroken / "model").num_parameters()
    expected = {"rung": "w32-12", "parameters": parameters, "tokens": last["tokens"], "loss": last["eval_loss"]}
    assert expected.items() < fitted["points"][-1].items() and fitted["held_out"]["loss"] == last["eval_loss"]
    assert (fitted["tokenizer"], fitted["seq_len"]) == (manifest(rung / "rows")["tokenizer"]["hash"], 32)
    (forecast,), unique = fitted["forecasts"], manifest(rung / "rows")["counts"]["tokens"]
    assert forecast["unique_tokens"] == pytest.approx(unique, rel=1e-3)
    assert forecast["low"] < forecast["loss"] == pytest.approx(read_ladder(out)[0].predict_loss(1e5, 5000, unique))
    for text in (printed, (out / "report.html").read_text()):
        assert f"{fitted['held_out']['error']:+.2%}" in text and f"{forecast['high']:.4f}" in text

    flags = {"ladder": out, "unique_tokens": "100m", "gpu_hours": 5, "card": "A100", "tokenizer": prepared / "tok"}
    printed = run("distributed/plan", **flags, max_extrapolation=1e12, json=True)
    plan = json.loads(printed[printed.index("{") :])
    said = [f"{plan['parameters'] / parameters:,.1f} times the most parameters", f"{fitted['held_out']['error']:+.2%}"]
    assert fitted["notes"] and all(each in " ".join(plan["caveats"]) for each in said + fitted["notes"])

    copy = {"script": "convert", "flags": {"input": str(tmp_path / "text.jsonl")}}
    write(tmp_path / "copy.json", json.dumps({"steps": {"text": copy}}).encode())
    run(EXPERIMENT, write(tmp_path / "plain.toml", b'recipe = "copy.json"\n[variants.a]'), output=out)
    assert not (out / "ladder.json").exists()
    run(EXPERIMENT, *words)
    assert json.loads((out / "ladder.json").read_text()) == fitted

    (rung / "model/manifest.json").unlink()
    assert "There is no fit" in run(EXPERIMENT, output=out, report_only=True)
    assert not (out / "ladder.json").exists()


@pytest.mark.full
def test_a_changed_config_trains_new_stable_phases_and_undoing_it_returns_to_the_old_ones(prepared, tmp_path):
    def fit(**flags):
        run(EXPERIMENT, *words, **flags)
        return json.loads((words[2] / "ladder.json").read_text())["points"]

    words = write_short_ladder(prepared, tmp_path)
    first, config = fit(), (tmp_path / "tiny.json").read_text()
    (tmp_path / "tiny.json").write_text(config.replace("0.003", "0.01"))
    assert "--overwrite would replace" in call(EXPERIMENT, *words)[1]
    assert all(old["loss"] != new["loss"] for old, new in zip(first, fit(overwrite=True), strict=True))
    stretches = manifest(words[2] / "runs/ladder/w32-12/seed-0/model")["stretches"]
    assert [stretch["training"]["learning_rate"] for stretch in stretches] == [0.01] * 4
    (tmp_path / "tiny.json").write_text(config)
    assert fit(overwrite=True) == first


@pytest.mark.full
def test_a_ladder_on_the_ablation_recipe_repeats_a_subset_and_scores_every_rung(tmp_path):
    words = write_ladder(tmp_path, {"steps": {"w16": [4, 8, 12], "w24": [4, 8], "w32": [4, 8, 12]}, "subsets": [2]})
    run(EXPERIMENT, *words)
    last = json.loads((words[2] / "ladder.json").read_text())["points"][-1]
    rows = open_dataset(f"{words[2]}/runs/ladder/w32-12-on-2pct/seed-0/packed/text:0-2")
    assert rows.manifest["settings"]["materialize"] and last["tokens"] > 2 * last["unique_tokens"]
    assert last["unique_tokens"] == pytest.approx(32 * len(rows), rel=0.01)
    assert len({row["size"] for row in read_jsonl(words[2] / "scores.jsonl")}) == 16


@pytest.mark.full
def test_a_ladder_on_slurm(cluster, prepared, tmp_path):
    words = write_short_ladder(prepared, tmp_path)
    result = cluster.foundry(EXPERIMENT, *words, "--executor", "slurm", "--wait")
    assert "8 of 8 runs are finished" in result.stdout, result.stdout + result.stderr
    assert len(json.loads((words[2] / "ladder.json").read_text())["points"]) == 8


if __name__ == "__main__":
    main(__file__)
