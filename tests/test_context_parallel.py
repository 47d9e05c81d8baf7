"""Context parallelism on real gloo ranks, against one process."""

import json
from pathlib import Path

import pytest

from llm_foundry.distributed.dataloader.batches import Collator
from llm_foundry.distributed.modeling.architecture import build_model_config
from llm_foundry.distributed.modeling.checks import check_context_parallel
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.tokens.dataset import open_dataset
from llm_foundry.shared.utils.errors import UserError

from helpers import PACK, TRAIN, main, refused, run
from training_helpers import (
    KNOWN,
    LLAMA,
    WORLD,
    assert_same_run,
    finish_ranks,
    metrics,
    on_ranks,
    run_flags,
    start_ranks,
)

pytestmark = pytest.mark.xdist_group("context_parallel")  # one worker, so that the ranks start only once

LENGTH = 160
FSDP = {"strategy": "fsdp"}
COMPILED = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
# Each has 4 query heads in 2 groups. The first two have a sliding window. As model, [training] and other sections:
MODELS = {
    "dense": (KNOWN["qwen3"], {}, {}),
    "experts": (KNOWN["mixtral"], {"router_balance": "exact", "router_z_loss_coef": 0.01}, {}),
    "dropout": (KNOWN["qwen3"] | {"attention_dropout": 0.1}, {}, {}),
    "lora": (LLAMA, {}, {"lora": {"r": 4}}),
}
# As model, ranks, [parallel] and [training]:
RUNS = {
    "ddp-2": ("dense", 2, {"context": 2}, {}),
    "fsdp-4": ("dense", 4, FSDP | {"context": 4}, {"gradient_checkpointing": True}),
    "experts-2x2": ("experts", 4, FSDP | {"context": 2, "expert": 4}, {}),
}
FULL_RUNS = {
    "ddp-2x2": ("dense", 4, {"context": 2}, {"gradient_checkpointing": True}),
    "hsdp-4": ("dense", 4, FSDP | {"context": 4, "replicate": 2}, {}),
    "experts-ddp-2": ("experts", 2, {"context": 2}, {}),
    "experts-4": ("experts", 4, FSDP | {"context": 4, "expert": 2}, {"gradient_checkpointing": True}),
    "lora-2": ("lora", 2, FSDP | {"context": 2}, {}),
    "compiled-ddp-2": ("dense", 2, {"context": 2}, COMPILED),
    "compiled-fsdp-2": ("dense", 2, FSDP | {"context": 2}, COMPILED | {"gradient_checkpointing": True}),
}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16, "factor": 2.0}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
ODDITIES = {
    "longrope": LLAMA | {"rope_parameters": LONG_ROPE},
    "three groups": LLAMA | {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 48},
}


def flags_for(prepared, folder, model, parallel, **training):
    section, own, sections = MODELS[model]
    rows = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 1, "eval_max_rows": 3}
    training = rows | {"max_steps": 6, "eval_steps": 3} | own | training
    flags = run_flags(prepared, folder, section, sections | {"parallel": parallel}, **training)
    return flags | {"datasets": folder.parent / "rows"}


@pytest.fixture(scope="module")
def runs(prepared, tmp_path_factory, request):
    """A folder with each model's run in one process, and with the runs on ranks. All take 6 rows a step."""
    root = tmp_path_factory.mktemp("context")
    run(PACK, input=prepared / "split/train", output=root / "rows", seq_len=LENGTH)
    wanted = RUNS | (FULL_RUNS if request.config.getoption("--full") else {})
    for model in {model for model, *_ in wanted.values()}:
        run(TRAIN, **flags_for(prepared, root / model, model, {}, gradient_accumulation_steps=2))
    jobs = {2: {}, 4: {}}
    for name, (model, ranks, parallel, training) in wanted.items():
        passes = 2 * parallel["context"] // ranks
        flags = flags_for(prepared, root / name, model, parallel, gradient_accumulation_steps=passes, **training)
        jobs[ranks][name] = {"flags": flags}
    # Stopped with a context of 2 on 2 ranks, continued on 4 ranks with one of 4, and ended in one process.
    tokens = 6 * LENGTH
    for ranks in jobs:
        flags = flags_for(prepared, root / "moved", "dense", {"context": ranks}, global_batch_tokens=tokens)
        flags["config"] = flags["config"].rename(root / f"moved-{ranks}.json")
        jobs[ranks]["moved"] = {"flags": flags, "hooks": ["signal_one_rank"], "notes": {"at": ranks}}
        for name, outcomes in on_ranks(ranks, root, jobs[ranks]).items():
            printed = "".join(outcome["printed"] for outcome in outcomes)
            assert f"stopped at step {ranks}" in printed if name == "moved" else not outcomes[0]["code"], printed
    run(TRAIN, **flags_for(prepared, root / "moved", "dense", {}, global_batch_tokens=tokens))
    return root


@pytest.mark.parametrize("name", [*RUNS, *(pytest.param(name, marks=pytest.mark.full) for name in FULL_RUNS)])
def test_ranks_that_share_their_rows_train_as_one_process_does(runs, name):
    reference = runs / (RUNS | FULL_RUNS)[name][0]
    assert_same_run(runs / name, reference, 1e-5)
    for key in ("eval_bits_per_byte", "balance_loss", "router_z_loss", "expert_load_max"):
        assert metrics(runs / name, key) == pytest.approx(metrics(reference, key), abs=1e-5, rel=0), key


@pytest.mark.full
def test_it_works_under_inductor_and_with_fp8_and_dropout(prepared, tmp_path):
    """Rounding to FP8 and dropout depend on the layout, so those losses only stay close."""
    run(PACK, input=prepared / "split/train", output=tmp_path / "rows", seq_len=LENGTH)
    noisy = {"bf16": True, "fp8": "tensorwise", "fp8_emulate": True, "fp8_min_features": 16}
    jobs = {
        name: {"flags": flags_for(prepared, tmp_path / name, model, FSDP | {"context": 2}, **training)}
        for name, model, training in [("inductor", "dense", {"torch_compile": True}), ("noisy", "dropout", noisy)]
    }
    for first, _ in on_ranks(2, tmp_path, jobs).values():
        assert first["code"] == 0, first["printed"]
    run(TRAIN, **flags_for(prepared, tmp_path / "plain", "dense", {}))
    assert_same_run(tmp_path / "inductor", tmp_path / "plain", 1e-5)
    assert metrics(tmp_path / "plain") != metrics(tmp_path / "noisy")
    assert metrics(tmp_path / "noisy") == pytest.approx(metrics(tmp_path / "plain"), abs=0.02)


def test_a_run_continues_with_another_context(runs):
    assert_same_run(runs / "moved", runs / "dense", 1e-5)


def test_the_documents_of_those_runs_lie_across_the_cuts(runs):
    dataset = open_dataset(str(runs / "rows"))
    rows = Collator([dataset], len(dataset), WORLD)([(0, row) for row in range(len(dataset))]).micro_batches[0]
    positions = rows.documents.positions
    assert (positions[:, positions.shape[1] // 2] > 0).float().mean() > 0.5
    assert (positions[:, 1:] == 0).any(1).float().mean() > 0.5


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.full), 4])
def test_logits_and_gradients_are_one_processs_and_editing_a_document_changes_no_other(tmp_path, full, ranks):
    names = [name for name, model in KNOWN.items() if "linear_attention" not in model.get("layer_types", ())]
    names = [*(names if full else ["gemma3_text"]), *ODDITIES]
    models = json.dumps({name: (KNOWN | ODDITIES)[name] for name in names})
    finish_ranks(start_ranks(ranks, Path(__file__).with_name("context_ranks.py"), tmp_path / "found.json", models))
    found = json.loads((tmp_path / "found.json").read_text())
    print(found)
    for name in names:
        assert max(found[name]["logits"], found[name]["gradients"]) < 1e-5, name
        assert found[name]["inside"] > 1e-3, name
        # Experts multiply rows in groups, whose sizes change how they round.
        assert found[name]["outside"] <= (1e-5 if "num_experts_per_tok" in KNOWN.get(name, ()) else 0), name


@pytest.mark.parametrize(
    ("section", "training", "ranks", "length", "message"),
    [
        (KNOWN["qwen3_5_text"], {}, 2, 32, "recurrent layers"),
        (KNOWN["granitemoehybrid"], {}, 2, 32, "recurrent layers"),
        ({"model_type": "roberta", "num_hidden_layers": 1}, {}, 2, 32, "masked language model"),
        (LLAMA | {"model_type": "phi"}, {}, 2, 32, "phi, only with gemma3_text"),
        (LLAMA, {"attn_implementation": "eager"}, 2, 32, '"eager"'),
        (LLAMA, {}, 8, 32, "4 attention heads"),
        (LLAMA, {}, 4, 30, "multiple of 4 tokens.* 30"),
        (LLAMA, {"fp8": "rowwise"}, 4, 32, "fp8 needs rows of a multiple of 64"),
    ],
)
def test_what_cannot_be_shared_is_refused(section, training, ranks, length, message):
    config, training = build_model_config(section, 100, None), TrainingConfig(**training)
    check_context_parallel(config, training, 1, [length])
    with pytest.raises(UserError, match=message):
        check_context_parallel(config, training, ranks, [64, length])


def test_a_dry_run_refuses_already(prepared, tmp_path):
    flags = run_flags(prepared, tmp_path, KNOWN["qwen3_5_text"], {"parallel": {"context": 2}})
    assert "recurrent layers" in refused(TRAIN, dry_run=True, **flags)


if __name__ == "__main__":
    main(__file__)
