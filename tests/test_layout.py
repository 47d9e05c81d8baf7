"""The automatic layout: what it chooses for faked cards, and that neither results nor fingerprints depend on it."""

import json
import random
from dataclasses import replace

import pytest
import torch

from llm_foundry.distributed.modeling.architecture import build_model_config
from llm_foundry.distributed.modeling.gpu_specs import find_gpu_spec
from llm_foundry.distributed.planner import auto, hardware, layouts
from llm_foundry.distributed.planner.hardware import Hardware
from llm_foundry.distributed.planner.workload import ModelSizes, Workload
from llm_foundry.distributed.training.batch_size import check_global_batch
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.utils.errors import UserError

from helpers import TRAIN, main, manifest, refused, run, write
from training_helpers import KNOWN, LLAMA, assert_same_run, build, metrics, on_ranks, packed, run_flags, weights

pytestmark = pytest.mark.xdist_group("layout")

DEEP = LLAMA | {"num_hidden_layers": 4, "tie_word_embeddings": True}
# 22 rows, which four ranks do not divide.
OPEN = {"per_device_train_batch_size": None, "global_batch_tokens": 22 * 32, "max_steps": 5, "warmup_steps": 1}
ONCE = {"strategy": "fsdp", "reshard_after_forward": False, "sync_each_batch": False}
WIDE = LLAMA | {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 3, "num_attention_heads": 32}


def nodes(gibibytes=79, network_gbits=800):
    return Hardware(replace(find_gpu_spec("H100"), gibibytes=gibibytes), 4, 3600, network_gbits)


@pytest.fixture(scope="module")
def runs(prepared, tmp_path_factory):
    root = tmp_path_factory.mktemp("layout")

    def flags(name, model=DEEP, parallel=None, **training):
        return run_flags(prepared, root / name, model, {"parallel": parallel or {}}, **OPEN | training)

    def job(name, hook, cards=None, **settings):
        return {"flags": flags(name, **settings), "hooks": [hook], "notes": {"at": cards}}

    run(TRAIN, **flags("one"))
    experts = {"model": KNOWN["mixtral"], "global_batch_tokens": 12 * 32}
    run(TRAIN, **flags("one-experts", **experts))
    frozen = experts | {"train_only": ["self_attn"], "max_steps": 2}
    run(TRAIN, **flags("one-frozen", **frozen))
    one_row = {"per_device_train_batch_size": 1, "global_batch_tokens": 12 * 32}

    def in_phases(name, parallel, **training):
        sections = {"parallel": parallel, "phases": [{"steps": 1}] * 3}
        settings = OPEN | {"max_steps": None, "lr_scheduler_type": "constant"} | training
        return {"flags": run_flags(prepared, root / name, LLAMA, sections, **settings), "hooks": ["leftovers"]}

    jobs = {
        "phases-ddp": in_phases("phases-ddp", {"context": 2}),
        "phases-fsdp": in_phases("phases-fsdp", ONCE | {"replicate": 2}, gradient_checkpointing=True),
        "roomy": job("roomy", "fake_card", [2**30] * 4) | {"hooks": ["fake_card", "saved_values"]},
        "tight": job("tight", "fake_card", [2**30, 2**30, 900_000, 2**30]),
        "too small": job("too small", "fake_card", [1000] * 4, max_steps=1),
        "once": job("once", "collectives", parallel=ONCE | {"replicate": 2, "expert": 2}, **experts | one_row),
        "frozen": job("frozen", "collectives", parallel={"expert": 2}, **frozen),
        "large passes": job("large passes", "largest_pass", per_device_train_batch_size=64, max_steps=1),
        "bf16-once": job("bf16-once", "collectives", parallel=ONCE, bf16=True, **one_row),
        "bf16-each": job("bf16-each", "collectives", parallel={"strategy": "fsdp"}, bf16=True, **one_row),
    }
    outcomes = on_ranks(4, root, jobs)
    assert not [rank["printed"] for outcome in outcomes.values() for rank in outcome if rank["code"]]
    return root, outcomes


def test_ranks_agree_on_a_layout_for_their_smallest_card_and_train_as_one_process(runs):
    root, outcomes = runs
    for name in ("roomy", "tight"):
        assert_same_run(root / name, root / "one", 1e-5)
        assert manifest(root / name / "model")["fingerprint"] == manifest(root / "one/model")["fingerprint"]
        assert len({tuple(rank["layout"]) for rank in outcomes[name]}) == 1
        assert "Layout for 4 x Fake" in outcomes[name][0]["printed"] and "2 to a node" in outcomes[name][0]["printed"]
    assert outcomes["roomy"][0]["layout"] == [4, 1, 1, 0]
    _, shards, passes, recomputed = outcomes["tight"][0]["layout"]
    assert shards > 1 and passes > 1 and 0 < recomputed < 4
    assert "8% of the work is padding" in outcomes["roomy"][0]["printed"]


def test_an_estimate_that_nothing_fits_warns_and_stops_no_run(runs):
    first = runs[1]["too small"][0]
    assert first["layout"] == [1, 4, 6, 4] and "parallel.context" in first["printed"]


def test_gradients_that_are_reduced_once_a_step_are_those_of_one_process(runs):
    root, outcomes = runs
    assert_same_run(root / "once", root / "one-experts", 1e-5)
    once, each = (outcomes[f"bf16-{name}"][0]["calls"] for name in ("once", "each"))
    assert (once["all_gather"], once["reduce_scatter"], each["reduce_scatter"]) == (5 * 5, 5 * 5, 3 * 5 * 5)
    # Sums of micro-batches in bfloat16 would move the first step's norm by about 1e-4 of itself.
    norms = [metrics(root / f"bf16-{name}", "grad_norm")[0] for name in ("once", "each")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-6)


@pytest.mark.parametrize("name", ["phases-ddp", "phases-fsdp"])
def test_a_phase_leaves_neither_weights_nor_new_process_groups_to_the_next(runs, name):
    for rank in runs[1][name]:
        assert rank["alive"] == [0, 0, 0]
        assert rank["groups"][0] < rank["groups"][1] == rank["groups"][2]


def test_frozen_experts_may_be_spread_over_ranks(runs):
    assert_same_run(runs[0] / "frozen", runs[0] / "one-frozen", 1e-5)


def test_no_pass_at_start_up_or_in_validation_is_larger_than_a_steps(runs):
    assert [rank["rows"] for rank in runs[1]["large passes"]] == [6] * 4


def test_replicas_share_the_host_memory_of_a_checkpoint(runs):
    root, outcomes = runs
    whole = 3 * sum(weight.numel() for weight in weights(root / "roomy").values())  # with AdamW's two moments
    assert [rank["saved"] for rank in outcomes["roomy"]] == pytest.approx([whole / 4] * 4, rel=0.02)


@pytest.mark.parametrize("layers", [0, 1, 3, 9])
def test_so_many_layers_are_recomputed(layers):
    objective, calls = build(DEEP, gradient_checkpointing_layers=layers), []
    for number, layer in enumerate(objective.model.model.layers):
        layer.mlp.register_forward_pre_hook(lambda *_, number=number: calls.append(number))
    objective(packed(torch.arange(8))).backward()
    assert calls == [0, 1, 2, 3, *reversed(range(min(layers, 4)))]


@pytest.mark.parametrize("rows", [2, 8])
def test_a_run_stays_finished_when_its_layouts_keys_leave_the_config(prepared, tmp_path, rows):
    def train(**keys):
        flags = run_flags(prepared, tmp_path, **OPEN | {"global_batch_tokens": 8 * 32} | keys)
        return run(TRAIN, **flags, separate_runs=True)

    train(per_device_train_batch_size=rows, gradient_checkpointing=True)
    assert "already finished" in train()
    assert "already finished" in train(gradient_checkpointing_layers=1)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1


def test_open_keys_are_recorded_as_the_first_release_recorded_their_defaults(prepared, tmp_path):
    def dry_run(**keys):
        printed = run(TRAIN, **run_flags(prepared, tmp_path, **keys), separate_runs=True, dry_run=True)
        return json.loads(printed[printed.index("{") :])

    given = dry_run(per_device_train_batch_size=8, gradient_checkpointing=False)
    assert dry_run(per_device_train_batch_size=None) == given


def test_keys_that_are_set_stay_and_the_rest_fits_if_anything_does():
    rng, model = random.Random(0), build_empty_model(build_model_config(WIDE, 32_000, None))
    estimator = layouts.CostEstimator(model, TrainingConfig(), [], 4096)
    choices = {"replicate": [1, 2], "reshard_after_forward": [False, True], "sync_each_batch": [False, True]}
    choices |= {"per_device_train_batch_size": [1, 3], "gradient_checkpointing": [False, True]}
    seen = set()
    for _ in range(60):
        given = {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.3}
        in_parallel = {key: value for key, value in given.items() if key in layouts.PARALLEL_KEYS}
        in_training = {key: value for key, value in given.items() if key not in in_parallel}
        training = TrainingConfig(global_batch_tokens=4096 * rng.randint(1, 300), **in_training)
        ranks, cards = rng.choice([2, 6, 8, 64]), nodes(rng.choice([6, 10, 16, 79]), rng.choice([20, 800]))
        work = Workload(ModelSizes.from_model(model), training, ParallelConfig(**in_parallel), ranks, 4096)
        best = estimator.find_best(work, cards, 0.4)
        chosen = vars(best.work.training) | vars(best.work.parallel)
        assert given.items() <= chosen.items() and best.work.step_tokens == work.step_tokens
        assert None not in [chosen[key] for key in (*layouts.PARALLEL_KEYS, *layouts.TRAINING_KEYS)]
        frugal = work.with_micro_batch(training.per_device_train_batch_size or 1)
        frugal = frugal.with_recomputed(0 if training.gradient_checkpointing is False else 3)
        frugal = replace(frugal, parallel=replace(work.parallel, strategy="fsdp").with_defaults())
        assert best.fits or not estimator.fits(frugal, cards)
        if best.fits and best.work.recomputed and training.gradient_checkpointing is None:
            assert not estimator.fits(best.work.with_recomputed(best.work.recomputed - 1), cards)
        seen.add((best.fits, best.work.recomputed > 0))
    assert len(seen) >= 3


def resolve(section, cards, ranks=8, parallel=None, **training):
    training = TrainingConfig(**{"global_batch_tokens": 2**20} | training)
    config = build_model_config(section, 32_000, None)
    return auto.resolve_layout(config, training, parallel or ParallelConfig(), cards, ranks, 4096)


def test_a_model_that_cannot_be_estimated_gets_a_cautious_guess(monkeypatch):
    def summarize(training, parallel):
        return parallel.strategy, training.per_device_train_batch_size, training.gradient_checkpointing

    other = {"model_type": "gpt2", "n_layer": 2}
    assert summarize(*resolve(other, nodes())) == ("ddp", 2, False)
    assert summarize(*resolve(other, nodes(1))) == ("fsdp", 2, True)
    assert summarize(*resolve(WIDE, nodes(), attn_implementation="eager")) == ("ddp", 2, False)
    monkeypatch.setattr(layouts, "measure_activations", lambda *_: torch.empty(1, device="meta").item())
    assert summarize(*resolve(WIDE, nodes(16))) == ("fsdp", 2, True)
    monkeypatch.setattr(auto, "build_empty_model", None)  # on a CPU, no model is even built
    assert summarize(*resolve(WIDE, None)) == ("ddp", 2, False)


def test_an_offloaded_model_is_in_host_memory_once():
    def count_replicas(offload):
        parallel = ParallelConfig(strategy="fsdp", reshard_after_forward=True, cpu_offload=offload)
        return resolve(WIDE, nodes(network_gbits=20), 16, parallel, per_device_train_batch_size=1)[1].replicate

    assert (count_replicas(False), count_replicas(True)) == (4, 1)


def test_a_micro_batch_that_sets_the_global_batch_is_not_chosen():
    assert resolve(LLAMA, nodes(), global_batch_tokens=None)[0].per_device_train_batch_size == 8


def test_keys_that_cannot_hold_are_refused(prepared, tmp_path):
    with pytest.raises(UserError, match="has no experts"):
        resolve(LLAMA, nodes(), parallel=ParallelConfig(expert=2))
    for keys, message in (
        (["training.gradient_checkpointing=false", "training.gradient_checkpointing_layers=2"], "contradicts"),
        (["parallel.gpu_memory_utilization=80"], "at most 1"),
        (["parallel.strategy=ddp", "parallel.replicate=2"], 'need strategy = "fsdp"'),
        (["training.global_batch_tokens=100"], "a multiple of the row length (32)"),
    ):
        assert message in refused(TRAIN, **run_flags(prepared, tmp_path, **OPEN), set=keys)


def test_a_global_batch_suits_any_ranks_that_it_keeps_busy():
    for ranks in (1, 24, 48, 512):
        check_global_batch(2**21, 4096, ranks)
    with pytest.raises(UserError, match="50% of their work would be padding"):
        check_global_batch(2**21, 4096, 1024)


@pytest.mark.parametrize(
    ("name", "free", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 22.9, ("H100", 23)),
        ("NVIDIA RTX 4090", 23.1, ("NVIDIA RTX 4090", 23)),
        ("NVIDIA A40", 9.1, ("A40", 10)),
    ],
)
def test_a_cards_memory_is_torchs_less_what_others_hold(monkeypatch, name, free, expected):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(free * 2**30), int(23.6 * 2**30)))
    card = hardware.read_card(torch.device("cuda", 0))
    assert (card.name, card.gibibytes) == expected


def test_the_network_is_the_sum_of_the_fastest_active_ports(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "RDMA_DEVICES", tmp_path)
    assert hardware.read_network_gbits() == 100
    ports = [("4: ACTIVE", "200 Gb/sec (4X HDR)")] * 2 + [("4: ACTIVE", "25 Gb/sec (1X EDR)"), ("4: ACTIVE", "")]
    for number, (state, rate) in enumerate([*ports, ("1: DOWN", "400 Gb/sec (4X NDR)")]):
        write(tmp_path / f"mlx5_{number}/ports/1/state", f"{state}\n".encode())
        write(tmp_path / f"mlx5_{number}/ports/1/rate", f"{rate}\n".encode())
    assert hardware.read_network_gbits() == 400


if __name__ == "__main__":
    main(__file__)
