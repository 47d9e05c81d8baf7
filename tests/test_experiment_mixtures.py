"""Mixtures: the fit and the cap on simulated losses, an experiment's runs, and real tiny proxies."""

import json
import random
import re
import shutil
import tomllib
import unicodedata
from collections import Counter
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from llm_foundry.shared.utils.errors import UserError
from llm_foundry.tools.experiments.definition import Experiment
from llm_foundry.tools.experiments.mixture import make_mixture_steps
from llm_foundry.tools.experiments.mixture_report import MeanScore
from llm_foundry.tools.mixtures import proxies as proxy_reading
from llm_foundry.tools.mixtures.caps import apply_caps, compute_caps, sample_weights
from llm_foundry.tools.mixtures.fitting import MEAN, check_proxies, fit_mixture
from llm_foundry.tools.mixtures.law import MixingLaw, predict_left_out, propose_weights
from llm_foundry.tools.mixtures.proxies import ProxyScores, read_proxies
from llm_foundry.tools.mixtures.stage import WeighedMixture

from helpers import (
    call,
    corpus_texts,
    documents,
    main,
    manifest,
    needs_corpus,
    read_jsonl,
    records,
    refused,
    run,
    write,
)
from training_helpers import LLAMA, TRAINING

EXPERIMENT, MIXTURE, TRAIN = "tools/experiment", "tools/mixture", "distributed/train"
LAWS = {"pt": MixingLaw(2.0, np.array([-3.0, -0.3, 0.2])), "en": MixingLaw(1.5, np.array([-0.2, -2.0, 0.2]))}
NO_CAPS = np.ones(3)


def simulate(seed, noise, laws=LAWS, count=12):
    rng, weights = np.random.default_rng(seed), [sample_weights(NO_CAPS, 100 * seed + n) for n in range(count)]
    return [
        ProxyScores(own.tolist(), {name: law.predict(own) + rng.normal(0, noise) for name, law in laws.items()})
        for own in weights
    ]


def test_the_fit_recovers_a_law_and_a_left_out_proxy_has_no_say_in_its_prediction():
    weights = np.array([proxy.weights for proxy in simulate(0, 0)])
    losses = LAWS["pt"].predict(weights)
    law = MixingLaw.fit(weights, losses)
    assert [law.floor, *law.slopes] == pytest.approx([2, -3, -0.3, 0.2], abs=1e-4)
    assert predict_left_out(weights, losses + np.eye(12)[5])[5] == pytest.approx(losses[5])


@pytest.mark.parametrize("seed", range(3))
def test_noisy_proxies_give_nearly_the_best_weights_and_none_to_a_useless_source(seed):
    def true_loss(weights):
        return np.mean([law.predict(weights) for law in LAWS.values()], 0)

    weights, fit = fit_mixture(simulate(seed, 0.01), {}, NO_CAPS)
    assert weights[2] == 0 and fit.is_trusted and "POOR" not in fit.describe()
    assert true_loss(weights) < true_loss(np.random.default_rng(0).dirichlet([0.5] * 3, 20_000)).min() + 0.002
    assert fit_mixture(simulate(seed, 0.01), {"pt": 3, "en": 1}, NO_CAPS)[0][0] > weights[0] + 0.1


def test_a_fit_to_losses_that_no_weight_changes_is_not_trusted(full):
    flat = {"pt": MixingLaw(2.0, np.zeros(3))}
    fits = [fit_mixture(simulate(seed, 0.01, flat), {}, NO_CAPS)[1] for seed in range(20 if full else 2)]
    doubted = [fit for fit in fits if not fit.is_trusted]
    print(f"{len(fits) - len(doubted)} of {len(fits)} are trusted")
    assert len(doubted) >= 0.95 * len(fits) and "TOO POOR TO TRUST" in doubted[0].describe()
    assert not fit_mixture(simulate(0, 0, flat), {}, NO_CAPS)[1].is_trusted


def test_all_weights_keep_the_cap_and_no_others_that_do_beat_the_proposal():
    rng = np.random.default_rng(0)
    for seed in range(100):
        sizes, epochs = 10 ** rng.uniform(5, 12, count := rng.integers(2, 25)), rng.uniform(1, 8)
        tokens = int(sizes.sum() * epochs * rng.choice([1e-3, 0.3, 0.99, 1]))
        caps, laws = compute_caps(sizes, tokens, epochs), [MixingLaw(1, rng.normal(0, 2, count)) for _ in range(3)]
        shares = rng.dirichlet(np.ones(3))
        tried = [propose_weights(laws, shares, caps), apply_caps(np.ones(count), caps)]
        tried = np.array(tried + [sample_weights(caps, 20 * seed + n) for n in range(20)])
        assert tried.sum(1) == pytest.approx(1) and tried.min() >= 0
        assert (tried * tokens / sizes).max() <= epochs * (1 + 1e-5)
        losses = shares @ [law.predict(tried) for law in laws]
        assert losses[0] <= losses.min() * (1 + 1e-5)
    assert apply_caps(np.ones(3), np.array([0.1, 0.4, 1])) == pytest.approx([0.1, 0.4, 0.5])
    with pytest.raises(UserError, match=r"the sources have 300, which is 1,200 .* Allow 4\.34 epochs"):
        compute_caps(np.array([100.0, 200]), 1300, 4)


def test_too_few_or_too_similar_proxies_are_refused():
    with pytest.raises(UserError, match="5 proxies have scores, and a fit for 3 sources needs 6"):
        check_proxies(simulate(0, 0, count=5), 3)
    with pytest.raises(UserError, match="too alike"):
        check_proxies([ProxyScores([n / 10, 1 - n / 10, 0], {}) for n in range(9)], 3)


def test_the_mean_of_targets_has_the_error_of_resampling_each_targets_items():
    rng, parts, resampled = np.random.default_rng(0), [], 0
    for share, bits, count in [(0.75, 1, 100), (0.25, 3, 400)]:
        sizes = rng.integers(50, 500, count)
        nats = sizes * rng.normal(bits, 0.2, count) * np.log(2)
        items = [{"task": "", "values": {"bits_per_byte": pair}} for pair in zip(-nats, sizes, strict=True)]
        task, value = SimpleNamespace(metric="bits_per_byte"), nats.sum() / sizes.sum() / np.log(2)
        parts.append((share, SimpleNamespace(items=items.copy, task=task, value=value)))
        drawn = rng.integers(count, size=(4000, count))
        resampled += share * nats[drawn].sum(1) / sizes[drawn].sum(1) / np.log(2)
    values = np.array([item["values"]["bits_per_byte"] for item in MeanScore(None, None, "", parts).items()])
    assert values.mean() == pytest.approx(resampled.mean(), abs=2e-3)
    assert values.std() / 500**0.5 == pytest.approx(resampled.std(), rel=0.05)


def write_mixture(folder, mixture=(), variables=(), **keys):
    """The words of an experiment on a large source and a small one."""
    config = write(folder / "tiny.json", json.dumps({"model": LLAMA, "training": TRAINING}).encode())
    for name, count in {"web": 60, "books": 12}.items():
        if not (path := folder / f"{name}.jsonl").exists():
            write(path, [*documents(count, name), *documents(8, "held", 2)])
    held = [str(write(folder / f"{name}.jsonl", documents(8, name, 2))) for name in ("held", "other")]
    variables = {"benchmarks": held, "config": str(config), "steps": 3, "seq_len": 32, "vocab_size": 320} | dict(
        variables
    )
    sources = {"web": "${here}/web.jsonl", "books": {"input": "${here}/books.jsonl", "text_key": "text"}}
    mixture = {"sources": sources, "tokens": "2k", "proxies": 5} | dict(mixture)
    keys = {"recipe": "ablation", "variables": variables, "mixture": mixture} | keys
    return [write(folder / "experiment.json", json.dumps(keys).encode()), "--output", folder / "out"]


def steps_of(words):
    return make_mixture_steps(Experiment.read(words[0]), words[2]).steps


def kinds(names):
    return Counter(name.rpartition("-")[0] for name in names)


def test_sources_are_prepared_once_and_a_change_costs_only_the_runs_that_it_bears_on(tmp_path):
    before = steps_of(write_mixture(tmp_path, variables={"benchmarks": "${baseline.held-out}"}, seeds=[0, 1]))
    own = {f"{step}-{name}": 1 for step in ("held-out", "clean", "tokens", "packed") for name in ("web", "books")}
    assert kinds(before) == own | {"bpe": 1, "weights": 8, "trained": 11, "scores": 11}
    cleaning = [step for name, step in before.items() if name.startswith("clean")]
    assert [kinds(step.after) for step in cleaning] == 2 * [{"held-out-web": 1, "held-out-books": 1}]
    assert ["--text-key" in step.argv for step in cleaning] == [False, True]

    before = steps_of(write_mixture(tmp_path))
    for change, runs in [({"proxies": 7}, 3), ({"tokens": 3e3, "max_epochs": 9}, 3), ({"targets": {"held": 1}}, 1)]:
        new = steps_of(write_mixture(tmp_path, change)).keys() - before.keys()
        assert kinds(new) == dict.fromkeys(["weights", "trained", "scores"], runs)


@pytest.mark.parametrize(
    ("mixture", "keys", "message"),
    [
        ({"sources": {"a": "x"}}, {}, "needs 2 to 100 sources"),
        ({"sources": {"a": "x", "../b": "y"}}, {}, "a source cannot be named '../b'"),
        ({"sources": {"a": "x", "text": "y"}}, {}, "a source cannot be named 'text'"),
        ({"sources": {"a": "x", "b": {"inptu": "y"}}}, {}, "Did you mean 'input'?"),
        ({"tokens": "many"}, {}, "'many' is not a number of tokens"),
        ({"proxies": 4}, {}, "2 sources need 5 to 500 proxies"),
        ({"max_epochs": 0}, {}, "'max_epochs' must be above 0"),
        ({"proxy": {"seq_len": 8}}, {}, "shares the data of the other runs: unknown key 'seq_len'"),
        ({"proxy": {"set": "training.max_steps=-1"}}, {}, "all proxies must be equally long"),
        ({}, {"seeds": [1000]}, "needs fresh ones"),
        ({}, {"variants": {"a": {}}}, "Move 'variants' to another file"),
        ({}, {"variables": {"input": "x"}}, "the text goes under [mixture.sources]"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(mixture, keys, message, tmp_path):
    assert message in refused(EXPERIMENT, *write_mixture(tmp_path, mixture, **keys))
    assert not (tmp_path / "out").exists()


def test_on_slurm_the_fit_waits_for_the_proxies_jobs_and_the_confirmation_for_the_fit(tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_FOUNDRY_ACCOUNT", "ours")
    words = write_mixture(tmp_path)
    printed = run(EXPERIMENT, *words, executor="slurm", cluster="jupiter", runs_per_node=4, dry_run=True)
    after = {name: set(rest.split(", ")) for name, rest in re.findall(r"# ---- ([\w-]+)(?:, after (.*))?", printed)}
    fit, order = next(name for name, step in steps_of(words).items() if step.after_any), list(after)
    assert {"node-1", "node-2"} <= after[fit] and fit in after["node-3"]
    assert order.index("node-2") < order.index(fit) < order.index("node-3")
    assert "8 runs, with 31 of 31 steps to do" in printed and "are not estimated: scores." in printed


def test_the_trainer_takes_a_file_of_sources_wherever_its_folder_has_moved(prepared, tmp_path):
    shutil.copytree(prepared, tmp_path / "old")
    inputs = [tmp_path / "old" / name for name in ("train", "validation")]
    large, small = (manifest(each)["counts"]["tokens"] for each in inputs)
    run(MIXTURE, input=inputs, output=tmp_path / "old/weights", tokens=large + small, max_epochs=1.5)
    folder = shutil.move(tmp_path / "old", tmp_path / 'the "new"')
    config = write(tmp_path / "tiny.json", json.dumps({"model": LLAMA, "training": TRAINING}).encode())
    flags = {"config": config, "checkpoint": tmp_path / "checkpoints", "output": tmp_path / "model", "dry_run": True}
    printed = run(TRAIN, sources=folder / "weights/sources.toml", **flags)
    capped = 1.5 * small / (large + small)
    weights = [weight for _, weight, _ in json.loads(printed[printed.index("{\n") :])["settings"]["data"]]
    assert capped < 0.5 and weights == pytest.approx([1 - capped, capped], rel=1e-5)
    assert "unknown key 'model'" in refused(TRAIN, sources=config, **flags)
    assert "not both" in refused(TRAIN, sources=config, datasets=folder / "train", **flags)


def test_a_target_finds_its_task_however_the_accents_of_either_are_stored(tmp_path, monkeypatch):
    stored = {"script": "distributed/train.py", "settings": {"data": [["a", 1, None]]}, "counts": {"steps": 1}}
    monkeypatch.setattr(proxy_reading, "find_manifest", lambda _: stored | {"contents": {}})
    monkeypatch.setattr(proxy_reading, "find_models", lambda *_: [SimpleNamespace(weights="hash")])
    for typed, task in product([unicodedata.normalize(form, "notícias") for form in ("NFC", "NFD")], repeat=2):
        monkeypatch.setattr(proxy_reading, "_read_losses", lambda _, task=task: {"hash": {task: 1.5, "en": 2.0}})
        found = read_proxies([tmp_path], [], [SimpleNamespace(key="a", contents=dict)], {typed: 3.0})
        assert found == ([ProxyScores([1.0], {task: 1.5})], {task: 3.0})


def trained(output):
    return {path.parts[-3]: path.stat().st_mtime_ns for path in output.glob("steps/trained-*/*/manifest.json")}


def block_a_proxy(words):
    """Put a file where the second proxy's checkpoints belong, and return it."""
    steps = make_mixture_steps(Experiment.read(words[0]), words[2])
    return write(words[2] / "steps" / steps.runs[1].trained / "checkpoints", b"")


def test_a_mixture_is_fitted_without_a_failed_proxy_confirmed_and_fitted_again_with_it(full, tmp_path):
    words = write_mixture(tmp_path, {"proxies": 6, "tokens": "20k", "proxy": {"steps": 2}})
    output, blocker = words[2], block_a_proxy(words)
    code, printed = call(EXPERIMENT, *words)
    status = run("tools/status", output)
    assert code == 1 and re.search(r"proxy-02 +failed: trained", status), printed
    assert "8 of 9 runs" in status
    assert manifest(output / "runs/fitted/seed-0/weights")["counts"] == {"sources": 2, "proxies": 5, "left_out": 1}
    assert len(records(output / "runs/equal/seed-0/clean/books")) == 12
    assert "5 of 6 are finished" in (output / "report.html").read_text()

    if full:
        before = trained(output)
        blocker.unlink()
        assert "9 of 9 runs" in run(EXPERIMENT, *words)
        assert len(before.items() & trained(output).items()) >= 7
    proposal = WeighedMixture.read(output / "runs/fitted/seed-0/weights")
    assert len(proposal.fit.proxies) == 5 + full and max(source.epochs for source in proposal.sources) < 4.0001
    written = tomllib.loads((output / "sources.toml").read_text())["data"]["sources"]
    data = manifest(output / "runs/fitted/seed-0/trained")["settings"]["data"]
    assert [each["weight"] for each in written] == [weight for _, weight, _ in data]
    config = write(tmp_path / "real.toml", b'[model]\nmodel_type = "llama"\n' + (output / "sources.toml").read_bytes())
    flags = {"set": "training.max_steps=9", "checkpoint": tmp_path / "checkpoints", "output": tmp_path / "model"}
    assert json.dumps(data[0][0]) in run(TRAIN, config=config, dry_run=True, **flags)
    verdicts = {(row["variant"], row["task"]): row for row in read_jsonl(output / "verdicts.jsonl")}
    assert len(verdicts) == 6 == verdicts["equal", MEAN]["comparisons"]
    both = [verdicts["equal", task]["difference"] for task in ("held", "other")]
    assert verdicts["equal", MEAN]["difference"] == pytest.approx(np.mean(both))

    copy = {"script": "convert", "flags": {"input": str(tmp_path / "books.jsonl")}}
    write(tmp_path / "copy.json", json.dumps({"steps": {"text": copy}}).encode())
    words[0].write_text(json.dumps({"recipe": "copy.json", "variants": {"a": {}}}))
    run(EXPERIMENT, *words)
    assert not (output / "sources.toml").exists()


@pytest.mark.full
def test_a_cap_that_cannot_be_met_trains_nothing(tmp_path):
    words = write_mixture(tmp_path, {"tokens": "1b"})
    assert call(EXPERIMENT, *words)[0] == 1 and not list(words[2].glob("steps/trained-*"))
    assert "No mixture fills a run of 1,000,000,000 tokens" in run("tools/status", words[2])
    assert "no proposal" in (words[2] / "report.html").read_text()
    assert "No mixture fills" in refused(EXPERIMENT, *write_mixture(tmp_path, {"tokens": "2b"}), dry_run=True)


@pytest.mark.full
def test_on_slurm_the_confirmation_follows_a_fit_without_a_failed_proxy(cluster, tmp_path):
    words = write_mixture(tmp_path, {"proxies": 6}, {"tasks": 1})
    block_a_proxy(words)
    result = cluster.foundry(EXPERIMENT, *words, "--executor", "slurm", "--wait", "--runs-per-node", 3)
    assert "8 of 9 runs are finished" in result.stdout, result.stdout + result.stderr
    assert "The fit to 5 proxies" in (words[2] / "sources.toml").read_text()


@needs_corpus
@pytest.mark.full
def test_the_fitted_mixture_leaves_out_noise_and_beats_equal_and_proportional_weights(tmp_path):
    rng, texts = random.Random(0), {}
    for name, file in {"pt": "por_bosque", "en": "eng_ewt"}.items():
        words = " ".join(corpus_texts(file)).split()
        passages = [" ".join(words[40 * at : 40 * at + 40]) for at in rng.sample(range(len(words) // 40), 2100)]
        texts |= {f"held-{name}": passages[:100], name: passages[100:]}
    texts["noise"] = ["".join(rng.sample(text, len(text))) for text in texts["pt"][:600] + texts["en"][:600]]
    paths = {name: str(write(tmp_path / f"{name}.jsonl", [{"text": it} for it in own])) for name, own in texts.items()}
    model = LLAMA | {"hidden_size": 64, "intermediate_size": 128, "tie_word_embeddings": True}
    training = {"per_device_train_batch_size": 8, "learning_rate": 6e-3, "warmup_steps": 20}
    config = write(tmp_path / "model.json", json.dumps({"model": model, "training": training}).encode())
    variables = {"benchmarks": [paths.pop("held-pt"), paths.pop("held-en")], "config": str(config)}
    variables |= {"steps": 250, "seq_len": 64, "vocab_size": 1024}
    proxy = {"steps": 150, "set": "training.learning_rate=2e-3"}  # at the higher rate, they are too noisy to fit
    mixture = {"sources": paths, "tokens": "1m", "proxies": 12, "proxy": proxy}
    print(run(EXPERIMENT, *write_mixture(tmp_path, mixture, variables, seeds=[0, 1, 2, 3])))
    proposal = WeighedMixture.read(tmp_path / "out/runs/fitted/seed-0/weights")
    assert proposal.fit.is_trusted and proposal.sources[2].name == "noise" and proposal.sources[2].weight < 0.05
    verdicts = [row for row in read_jsonl(tmp_path / "out/verdicts.jsonl") if row["task"] == MEAN]
    assert [row["variant"] for row in verdicts if row["low"] is not None] == ["equal", "proportional"]
    means = Counter()
    for row in read_jsonl(tmp_path / "out/scores.jsonl"):
        means[row["variant"], row["seed"]] += row["value"] / 2 if row["metric"] == "bits_per_byte" else 0
    gains = [means[name, seed] - means["fitted", seed] for name in ("equal", "proportional") for seed in range(4)]
    print(gains)
    assert min(gains) > 0


if __name__ == "__main__":
    main(__file__)
