"""plan.py --gpu-hours: a whole config from the text and the hours."""

import json
import tomllib
from dataclasses import asdict, replace

import pytest

from llm_foundry.distributed.planner import rules
from llm_foundry.distributed.planner.sizing import Allocator, Candidate
from llm_foundry.shared.training.scaling_law import LADDER_FORMAT, PUBLISHED_LAW

from helpers import ENCODE, PACK, ROOT, TRAIN, documents, manifest, refused, run, write

PLAN, TINY = "distributed/plan", ROOT / "distributed/configs/tiny.toml"
# What Kim et al. found best: steps of 262,144 tokens in an epoch, millions of parameters, epochs, rate and decay.
TUNED = [
    *((800, 150, 16, 3e-3, 0.8), (800, 300, 16, 3e-3, 1.6), (800, 600, 8, 1e-3, 3.2), (800, 1400, 8, 1e-3, 3.2)),
    *((1600, 150, 32, 3e-3, 0.8), (1600, 300, 16, 3e-3, 0.8), (1600, 600, 8, 1e-3, 1.6), (1600, 1400, 8, 1e-3, 3.2)),
    *((3200, 150, 64, 3e-3, 0.4), (3200, 300, 16, 3e-3, 0.4), (3200, 600, 16, 3e-3, 0.4), (3200, 1400, 8, 1e-3, 1.6)),
    *((6400, 150, 64, 3e-3, 0.1), (6400, 300, 32, 1e-3, 0.4), (6400, 600, 16, 1e-3, 0.8), (6400, 1400, 8, 1e-3, 0.8)),
]


def plan(**flags):
    printed = run(PLAN, card="A100", json=True, **flags)
    return json.loads(printed[printed.index("{") :])


def says(found, words):
    return any(words in caveat for caveat in found["caveats"])


def test_the_rules_are_within_a_factor_of_two_of_the_tuned_runs():
    for steps, millions, epochs, rate, decay in TUNED:
        parameters, unique = millions * 1e6, steps * 262_144
        timescale = rules.suggest_timescale(parameters, epochs * unique, unique, epochs * steps)
        assert 0.5 < timescale * rate * decay < 2
        assert 0.5 < rules.get_max_epochs(parameters, unique) / epochs < 2


def test_the_allocation_is_the_one_that_the_laws_authors_found():
    models = [Candidate({}, n * 10**8, 1, 1 / (6 * n * 1e8), True) for n in range(1, 200)]  # an hour is a FLOP
    best = Allocator(PUBLISHED_LAW, models, 25e9).find_best(6 * 8.67e9 * 178e9)
    assert (best.model.parameters, best.tokens) == pytest.approx((6.8e9, 227e9), rel=0.04)


def test_much_text_takes_the_hours_and_the_written_config_has_that_estimate(tmp_path):
    found = plan(unique_tokens="1t", gpu_hours=300, nodes=2, network_gbits=20, output=tmp_path / "run.toml")
    assert 240 < found["gpu_hours"][1] <= 300 and not says(found, "would not help")
    assert 10 < found["tokens"] / found["parameters"] < 40
    again = plan(config=tmp_path / "run.toml", nodes=2, network_gbits=20)
    assert again["parameters"] == found["parameters"]
    assert again["estimates"]["as_configured"]["fits"]
    assert again["estimates"]["as_configured"]["gpu_hours"] == found["gpu_hours"]


def test_little_text_leaves_hours_unspent():
    found = plan(unique_tokens="100m", gpu_hours=5000)
    assert found["gpu_hours"][1] < 50 and says(found, "5,000 GPU hours would not help")
    assert found["config"]["training"]["weight_decay"] > 1 and says(found, "Extrapolated: the runs of Kim")
    assert "2305.16264" in found["reasons"]["Model"] and "Loss" not in found["reasons"]


def test_a_ladder_changes_the_size_for_its_own_tokenizer_and_near_its_rungs(prepared, tmp_path):
    def write_ladder(**changed):
        ladder = LADDER_FORMAT | {"law": asdict(replace(PUBLISHED_LAW, A=PUBLISHED_LAW.A / 2)), "seq_len": 512}
        ladder |= {"tokenizer": manifest(prepared / "train")["tokenizer"]["hash"], "held_out": {"error": 0.01}}
        ladder |= {"points": [{"parameters": 1e8, "tokens": 2e9}]} | changed
        return write(tmp_path / "ladder.json", json.dumps(ladder).encode())

    flags = {"unique_tokens": "100m", "gpu_hours": 50, "tokenizer": prepared / "tok"}
    own = plan(**flags, ladder=write_ladder())
    assert own["parameters"] < plan(**flags)["parameters"] / 2 and "ladder" in own["reasons"]["Model"]
    assert says(own, "the ladder's rows of 512 tokens")
    flags["card"] = "A100"
    assert "Give that as --tokenizer" in refused(PLAN, **flags | {"tokenizer": None}, ladder=tmp_path)
    assert "another tokenizer" in refused(PLAN, **flags, ladder=write_ladder(tokenizer="other"))
    small = write_ladder(points=[{"parameters": 1e8, "tokens": own["tokens"] / 11}])
    assert "11.0 times the most tokens, and the limit is 10" in refused(PLAN, **flags, ladder=small)


def test_a_config_with_phases_is_estimated_a_phase_at_a_time():
    flags = {"config": TINY, "seq_len": 64}
    flags["set"] = ["training.global_batch_tokens=4096", "phases.1.steps=400", "phases.2.steps=100"]
    assert "Give --phase" in refused(PLAN, card="A100", **flags)
    assert plan(**flags, phase=2)["tokens"] == 100 * 4096


def test_only_what_the_user_gave_is_called_theirs():
    flags = {"config": TINY, "unique_tokens": "50m", "gpu_hours": 10, "seq_len": 512}
    reasons = plan(**flags, set=["training.lr_scheduler_type=cosine", "training.global_batch_tokens=50000"])["reasons"]
    assert "The shape: Yours. The warmup: As in Bergsma" in reasons["Schedule"]
    assert "In place of your 50,000" in reasons["Batch"]


def test_train_py_runs_the_config_for_the_planned_epochs_of_rehydrated_rows(prepared, tmp_path):
    rows = documents(40, sentences=1)
    rows = [row | {"text": row["text"][:50], "metadata": {"minhash_cluster_size": 2}} for row in rows]
    run(ENCODE, input=write(tmp_path / "a.jsonl", rows), output=tmp_path / "tokens", tokenizer=prepared / "tok")
    run(PACK, input=tmp_path / "tokens", output=tmp_path / "rows", seq_len=48, rehydrate=True, repeats="2:3")
    unique, config = manifest(tmp_path / "tokens")["counts"]["tokens"], tmp_path / "run.toml"
    flags = {"gpu_hours": 1, "gpus": 1, "epochs": 6, "set": "training.global_batch_tokens=192"}
    found = plan(**flags, datasets=tmp_path / "rows", output=config)
    assert found["unique_tokens"] == unique and says(found, "rehydrated")
    assert tomllib.loads(config.read_text()) == found["config"]
    places = {"checkpoint": tmp_path / "checkpoints", "output": tmp_path / "model"}
    printed = run(TRAIN, config=config, datasets=tmp_path / "rows", tokenizer=prepared / "tok", **places)
    assert f"{found['parameters']:,} parameters" in printed
    assert manifest(tmp_path / "model")["counts"]["tokens"] == pytest.approx(6 * unique, rel=0.05)
    assert "Give --unique-tokens" in refused(PLAN, card="A100", **flags, datasets=f"{tmp_path / 'rows'}:0-50")


def test_a_given_model_and_a_tuned_rate_stay_and_the_decay_follows_the_rate(tmp_path):
    flags = {"config": TINY, "unique_tokens": "50m", "gpu_hours": 10, "output": tmp_path / "run.toml"}
    usual = plan(**flags)["config"]
    assert "--overwrite" in refused(PLAN, card="A100", **flags, set="training.base_width=64")
    tuned = plan(**flags, set="training.base_width=64", overwrite=True)["config"]
    assert usual["model"] == tuned["model"] == tomllib.loads(TINY.read_text())["model"]
    assert usual["training"]["learning_rate"] != tuned["training"]["learning_rate"] == 4e-3
    products = [each["training"]["learning_rate"] * each["training"]["weight_decay"] for each in (usual, tuned)]
    assert products[0] == pytest.approx(products[1], rel=0.1)
    assert tuned["training"]["save_steps"] == 250


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gpu_hours": None}, "--unique-tokens needs --gpu-hours"),
        ({"gpu_hours": "nan"}, "not a number above 0"),
        ({"unique_tokens": None}, "needs --unique-tokens"),
        ({"unique_tokens": 1000}, "give only 1 step"),
        ({"tokens": "1t"}, "take more than 1 GPU hours"),
        ({"tokens": "1b", "epochs": 2}, "not both"),
        ({"output": TINY}, "other than --config"),
        ({"set": "training.max_steps=5"}, "give --tokens or --epochs"),
        ({"set": "training.warmup_steps=10000000"}, "would cover all"),
        ({"set": "phases.1.steps=5"}, "without phases"),
        ({"set": "parallel.strategy=fsdp"}, "chooses the layout"),
        ({"set": "model.name_or_path=a/b"}, "from scratch"),
        ({"config": None, "set": "training.base_width=64"}, "that you tuned"),
    ],
)
def test_mistakes_are_refused(change, message):
    assert message in refused(PLAN, **{"config": TINY, "card": "A100", "unique_tokens": "1b", "gpu_hours": 1} | change)
