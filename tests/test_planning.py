"""plan.py, and its formulas against a step in a simulated world."""

import json

import pytest

from llm_foundry.distributed.planner.rules import suggest_rate_and_batch
from llm_foundry.distributed.planner.traffic import Collective

from helpers import ROOT, TRAIN, main, refused, run
from training_helpers import run_flags

PLAN, CONFIGS = "distributed/plan", ROOT / "distributed/configs"
SHALLOW = ["model.num_hidden_layers=4"]
FULL = pytest.mark.full


def plan(config, **flags):
    printed = run(PLAN, config=CONFIGS / f"{config}.toml", json=True, **flags)
    return json.loads(printed[printed.index("{") :])


def simulate(config, ranks, changes, **flags):
    flags = {"configs": CONFIGS / f"{config}.toml", "ranks": ranks, "set": changes or None, "gpus": 4} | flags
    return json.loads(run("tools/benchmarks/scaling", **flags, json=True).splitlines()[-1])


def assert_formulas_hold(found):
    counted, formula = found["bytes"]["counted"], found["bytes"]["formula"]
    for kind in counted.keys() | formula.keys():  # padding, norms and counts are in no formula
        assert counted[kind] == pytest.approx(formula.get(kind, 0), rel=0.01, abs=1e5), kind
    assert found["memory"]["estimated"] == pytest.approx(found["memory"]["tracked"], rel=0.1)


def layout(rows=1, recomputed=0, replicate=1, expert=1, reshard=True, each=True):
    training = {"per_device_train_batch_size": rows, "gradient_checkpointing_layers": recomputed}
    parallel = {"strategy": "fsdp", "replicate": replicate, "expert": expert}
    parallel |= {"reshard_after_forward": reshard, "sync_each_batch": each}
    named = {"training": training, "parallel": parallel}
    return [f"{name}.{key}={str(value).lower()}" for name, keys in named.items() for key, value in keys.items()]


@pytest.mark.parametrize(
    ("config", "ranks", "changes"),
    [
        ("qwen3-8b", 256, [*SHALLOW, *layout(recomputed=3), "training.global_batch_tokens=2097152"]),
        ("qwen3-moe-30b", 256, [*SHALLOW, *layout(4, recomputed=4, expert=8)]),
        ("llama-1b", 256, [*SHALLOW, *layout(2, replicate=64, reshard=False), "training.optim=muon"]),
        ("mixtral-3b", 256, [*SHALLOW, *layout(1, 1, 16, 4, each=False), "training.router_balance=exact"]),
        ("qwen3-8b", 16, [*SHALLOW, *layout(4, 2), "parallel.context=16", "training.global_batch_tokens=16384"]),
        ("llama-1b", 1, [*SHALLOW, "training.global_batch_tokens=8192"]),
        ("llama-1b", 256, [*SHALLOW, *layout(reshard=False), "lora.r=16", "training.train_only=['layers[-1:]']"]),
        pytest.param("llama-1b", 1, ["lora.r=16", "training.global_batch_tokens=8192"], marks=FULL),
        pytest.param("qwen3-8b", 256, [*layout(4), "training.train_only=['layers[-4:]']"], marks=FULL),
        pytest.param("qwen3.5-530m", 1, ["training.global_batch_tokens=8192"], marks=FULL),
    ],
)
def test_a_simulated_step_has_the_formulas_collectives_and_the_estimates_memory(config, ranks, changes):
    found = simulate(config, ranks, changes)
    counted = found["bytes"]["counted"]
    assert bool(found["bytes"]["formula"]) == (ranks > 1)
    if "training.optim=muon" in changes:
        formula = found["bytes"]["formula"]  # rank 0's matrices need not be the busiest rank's
        assert counted.pop("all_to_all") == pytest.approx(formula.pop("all_to_all"), rel=0.3)
    assert_formulas_hold(found)


def test_with_memory_to_spare_each_weight_and_gradient_travels_once_in_three_passes():
    changes = ["model.num_hidden_layers=2", *layout(reshard=False, each=False), "training.global_batch_tokens=98304"]
    found = simulate("qwen3-8b", 8, changes)
    assert found["accumulation"] == 3
    assert (found["calls"]["all_gather"], found["calls"]["reduce_scatter"]) == (3, 3)  # two layers and the rest
    assert_formulas_hold(found)


@pytest.mark.parametrize(
    "config", ["llama-1b", *(pytest.param(name, marks=FULL) for name in ("mixtral-3b", "phi3-3b", "qwen3-8b"))]
)
def test_shipped_configs_scale_to_64_gpus_without_keys_for_their_layout(config):
    found = simulate(config, 64, [])
    assert_formulas_hold(found)
    assert found["scaling"]["without_recomputation"] >= 0.9 and found["memory"]["tracked"] < 0.85 * 79 * 2**30


@FULL
def test_an_8b_model_fits_rows_of_131072_tokens_on_8_cards_of_80_gb():
    long = ["parallel.context=8", "model.max_position_embeddings=131072", "training.global_batch_tokens=262144"]
    found = simulate("qwen3-8b", 8, long, seq_len=131_072, gpus=8)
    assert_formulas_hold(found)
    assert found["memory"]["fits"] and found["memory"]["tracked"] < 0.85 * 79 * 2**30


def test_a_plan_fits_the_clusters_card_and_its_settings_are_those_of_the_trainer(prepared, tmp_path):
    found = plan("mixtral-3b", cluster="marvin", partition="mlgpu_short", tokens="10b", nodes=2, set=SHALLOW)
    assert (found["assumed"]["card"], found["assumed"]["per_node"]) == ("A40", 8)
    assert found["parameters"] - found["active_parameters"] == 4 * 6 * 3 * 2048 * 4096
    suggested = found["estimates"]["suggested"]
    assert suggested["gibibytes"]["total"] <= 0.8 * 44
    assert suggested["settings"]["training.max_steps"] == -(-(10**10) // 2_097_152)
    flops = 6 * (found["active_parameters"] - 32_000 * 2048) + 6 * 4 * 2048 * 4096
    assert suggested["gpu_hours"][0] * suggested["scaling_efficiency"][0] == pytest.approx(
        1e10 * flops / (150e12 * 0.25) / 3600, rel=0.02
    )
    assert "training.warmup_steps=477" in suggested["set"] and "from 1,000 to 477" in suggested["notes"][0]
    run(TRAIN, **run_flags(prepared, tmp_path), set=suggested["set"], dry_run=True)
    flags = run_flags(prepared, tmp_path, gradient_accumulation_steps=2)
    printed = run(PLAN, config=flags["config"], card="A40", tokens="1m", seq_len=32)
    assert "covers all" not in run(TRAIN, **flags, set=printed.split("--set ")[1].splitlines()[0].split(), dry_run=True)
    assert "covers all 3 steps" in run(TRAIN, **flags, set="training.max_steps=3", dry_run=True)


def test_a_large_model_gets_more_nodes_or_is_refused():
    wide = [*SHALLOW, "model.intermediate_size=262144"]  # 13B parameters, which take 200 GiB to train
    assert plan("qwen3-8b", cluster="bender", set=wide, card="A100")["gpus"] > 4
    assert "No layout fits on 4 x A40" in refused(
        PLAN, config=CONFIGS / "qwen3-8b.toml", cluster="bender", nodes=1, set=wide
    )


def test_the_text_calls_estimates_so_also_for_an_encoder():
    printed = run(PLAN, config=CONFIGS / "roberta-3-layer.toml", cluster="jupiter", tokens="1b")
    assert "4 x GH200" in printed
    assert printed.index("ESTIMATE") < printed.index("Memory per GPU") < printed.index("Learning rate")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"cluster": "generic"}, "Give --card"),
        ({"card": "A101"}, "no card that we know"),
        ({"cluster": "marvin", "partition": "sgpu_shrot"}, "Did you mean 'sgpu_short'"),
        ({"cluster": "marvin", "partition": "lm_short"}, "has no GPUs"),
        ({"cluster": "marvin", "gpus": 32}, "at most 4. For more, give --nodes"),
        ({"cluster": "baf", "nodes": 2}, "at most 1 node"),
        ({"cluster": "marvin", "tokens": None}, "Give --tokens"),
    ],
)
def test_a_question_that_has_no_answer_is_refused(flags, message):
    assert message in refused(PLAN, **{"config": CONFIGS / "tiny.toml", "tokens": "1b"} | flags)


def test_the_suggested_rate_and_batch_are_near_those_of_deepseeks_7b():
    """It had 30 layers of width 4,096, 2 trillion tokens, a rate of 4.2e-4 and 9.4 million tokens a step."""
    assert suggest_rate_and_batch(30, 4096, 4096, 2 * 10**12) == (pytest.approx(4.2e-4, rel=0.03), 2**23)


def test_traffic_stays_on_the_fast_link_until_a_group_leaves_its_node():
    def seconds(kind, ranks, stride=1):
        return Collective(kind, ranks, stride, 800).seconds(4, node_speed=100, network_speed=10)

    assert (seconds("all_gather", 4), seconds("all_gather", 8), seconds("all_reduce", 4)) == (6, 70, 12)
    assert seconds("all_reduce", 2, stride=4) == 4 * 80  # four groups share the node's network
    assert seconds("all_to_all", 8) == 4 * 40


if __name__ == "__main__":
    main(__file__)
