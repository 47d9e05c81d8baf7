"""A run's checkpoints and model are whole, are what their records say, and are never lost to a bad run."""

import hashlib
import json
import os
import pickle
import shutil
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from llm_foundry.distributed import run_config, training_config
from llm_foundry.distributed.checkpointing.generation_config import GenerationSettings
from llm_foundry.distributed.checkpointing.loader import Checkpoint
from llm_foundry.distributed.modeling.architecture import build_model_config
from llm_foundry.distributed.modeling.checks import check_balanced
from llm_foundry.distributed.training.optimizer import ShardedOptimizer
from llm_foundry.shared.models.checkpoints import read_weights
from llm_foundry.shared.models.tokenizer import load_tokenizer, pin_tokenizer
from llm_foundry.shared.utils.errors import UserError

from helpers import ENCODE, PIECES, TRAIN, call, documents, main, manifest, refused, run, snapshot, write
from training_helpers import KNOWN, LLAMA, flip_bit, history, metrics, run_flags, saved, weight_bytes

EXPORT, REWIND = "distributed/export", "distributed/rewind"
SMALL = LLAMA | {"num_hidden_layers": 1}
SHORT = {"max_steps": 4, "save_steps": 2, "warmup_steps": 1, "lr_scheduler_type": "constant"}
TEXT = "The nation's 12345 ações: भारत एक विशाल देश है।\n\n  a\u0301"
full = pytest.mark.full


def short(prepared, folder, model=SMALL, **training):
    return run_flags(prepared, folder, model, **SHORT | training) | {"validation": None}


@pytest.fixture(scope="module")
def reference(prepared, tmp_path_factory):
    run(TRAIN, **short(prepared, folder := tmp_path_factory.mktemp("reference")))
    return folder


@pytest.fixture
def copy(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "copy")


def step(folder, number):
    return folder / f"checkpoints/step-{number:08d}"


def action(printed):
    return json.loads(printed[printed.index("{\n") :])["action"]


def as_released(checkpoint):
    record = json.loads((checkpoint / "trainer.json").read_text())
    for key in ("checksums", "record_checksum", "stretches", "contents", "sources"):
        del record[key]
    del record["progress"]["divergence"]
    (checkpoint / "trainer.json").write_text(json.dumps(record))


# Divergence


def test_a_diverged_run_fails_keeps_its_last_good_checkpoint_and_can_be_rewound(prepared, copy):
    flags = short(prepared, copy, max_steps=12, save_steps=1, save_total_limit=1, logging_steps=100)
    for _ in range(2):  # the second finds no step left
        code, printed = call(TRAIN, **flags, set="training.learning_rate=3.0")
        assert (code, saved(copy)) == (1, [4, 12])
        assert "rewind.py --to-step 4" in printed
    assert not (copy / "model/manifest.json").exists()
    assert "had diverged" in refused(EXPORT, checkpoint=copy / "checkpoints", output=copy / "bad")
    run(REWIND, checkpoint=copy / "checkpoints", to_step=4)
    run(TRAIN, **flags)
    assert saved(copy) == [12]
    assert [(each["first_step"], each["last_step"]) for each in manifest(copy / "model")["stretches"]] == [
        (1, 4),
        (5, 12),
    ]


def test_a_last_update_that_ruins_the_model_is_noticed(prepared, copy):
    flags = short(prepared, copy, max_steps=5, save_total_limit=1, learning_rate=3.0)
    assert (call(TRAIN, **flags)[0], saved(copy)) == (1, [4, 5])
    assert max(metrics(copy)) < 7
    run(TRAIN, **flags, set="training.max_loss_rise=1e9")


@full
def test_a_spike_that_recovers_is_no_failure(prepared, tmp_path, monkeypatch):
    update = ShardedOptimizer.step

    def spiking(optimizer, number, factor):
        norm = update(optimizer, number, factor)
        optimizer._all[-1].data.mul_({4: 200, 9: 1 / 200}.get(number, 1))  # the output layer
        return norm

    monkeypatch.setattr(ShardedOptimizer, "step", spiking)
    printed = run(TRAIN, **short(prepared, tmp_path, max_steps=14, save_total_limit=1))
    assert "has diverged after step 4" in printed and "has recovered" in printed
    assert saved(tmp_path) == [14]


def test_harder_data_is_no_divergence(prepared, tmp_path):
    easy = {"datasets": f"{prepared}/train:0-1"}
    run(TRAIN, **short(prepared, tmp_path, max_steps=30, save_steps=30, learning_rate=0.03) | easy)
    run(TRAIN, **short(prepared, tmp_path, max_steps=35, save_steps=30, learning_rate=1e-5))
    assert min(metrics(tmp_path)[30:]) > metrics(tmp_path)[29] + 3


# A true description


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"set": "training.learning_rate=1e-4"}, {"set": "training.global_batch_tokens=256"}, {}]
)
def test_a_change_that_no_step_would_follow_is_refused(prepared, copy, change):
    flags, before = short(prepared, copy), snapshot(copy)
    change = change or {"datasets": prepared / "validation"}
    for output in ({"overwrite": True}, {"output": copy / "other"}):
        assert "no step left" in refused(TRAIN, **flags | change | output)
    assert snapshot(copy) == before


def test_each_stretch_is_recorded_with_its_own_data_and_settings(prepared, copy):
    run(TRAIN, **short(prepared, copy, max_steps=7, learning_rate=1e-4) | {"datasets": prepared / "validation"})
    first, second = manifest(copy / "model")["stretches"]
    for stretch, steps, rate, data in ((first, (1, 4), 3e-3, "train"), (second, (5, 7), 1e-4, "validation")):
        (source,) = stretch["data"]
        assert (stretch["first_step"], stretch["last_step"], stretch["training"]["learning_rate"]) == (*steps, rate)
        assert source["input"] == {"fingerprint": manifest(prepared / data)["fingerprint"]}
        assert source["rows"] == 4 * (steps[1] - steps[0] + 1)
    run(EXPORT, checkpoint=copy / "checkpoints", step=4, output=copy / "four")
    assert manifest(copy / "four")["stretches"] == [first]


@full
def test_a_model_with_the_same_last_settings_and_another_past_is_another_job(prepared, copy, tmp_path):
    run(TRAIN, **short(prepared, tmp_path, max_steps=6, learning_rate=1e-4))
    flags = short(prepared, copy, max_steps=6, learning_rate=1e-4)
    assert "earlier steps" in refused(TRAIN, **flags | {"output": tmp_path / "model"})
    run(TRAIN, **flags)
    shutil.rmtree(copy / "checkpoints")
    assert "already finished" in run(TRAIN, **flags)


@full
def test_a_key_that_is_added_later_counts_only_when_it_is_set(prepared, tmp_path, monkeypatch):
    flags = short(prepared, tmp_path, max_steps=1) | {"separate_runs": True}
    run(TRAIN, **flags)

    @dataclass(frozen=True)
    class Later(training_config.TrainingConfig):
        label_smoothing: float | None = None

    monkeypatch.setattr(run_config, "TrainingConfig", Later)
    assert "already finished" in run(TRAIN, **flags)
    assert "label_smoothing" in refused(TRAIN, **flags, set="training.label_smoothing=0.1")
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1


def test_overwrite_is_announced_and_a_mistake_costs_nothing(prepared, copy):
    flags, before = short(prepared, copy) | {"overwrite": True}, (manifest(copy / "model"), weight_bytes(copy))
    assert action(run(TRAIN, **flags, dry_run=True)) == "nothing"
    for other in ({"set": ["training.max_steps=6"]}, {"checkpoint": copy / "new", "set": ["training.seed=1"]}):
        assert action(run(TRAIN, **flags | other, dry_run=True)) == "overwrite"
        other["set"] += ["training.torch_compile=true", "training.torch_compile_backend=inducter"]
        assert "inductor" in refused(TRAIN, **flags | other)
        assert (manifest(copy / "model"), weight_bytes(copy), saved(copy)) == (*before, [2, 4])


# Changed inputs


def test_one_changed_weight_of_a_large_starting_model_is_noticed(prepared, reference, tmp_path):
    base = shutil.copytree(reference / "model", tmp_path / "base", ignore=shutil.ignore_patterns("manifest.json", ".*"))
    tensors = load_file(base / "model.safetensors") | {"extra": torch.zeros(3_000_000)}  # too large for samples
    save_file(tensors, base / "model.safetensors")
    flags = short(prepared, tmp_path, {"name_or_path": str(base)}, max_steps=1)
    run(TRAIN, **flags)
    write(base / "scores.json", b"{}")
    assert "already finished" in run(TRAIN, **flags)
    tensors["extra"][200_000] = 1
    save_file(tensors, base / "model.safetensors")
    assert "other initial weights" in refused(TRAIN, **flags)
    assert "another job" in refused(TRAIN, **flags | {"checkpoint": tmp_path / "new"})


def test_a_changed_config_file_or_tokenizer_is_noticed(prepared, copy):
    def with_file(**more):
        return short(prepared, copy, {"config_file": str(write(copy / "model.json", [SMALL | more]))})

    assert "already finished" in run(TRAIN, **with_file())
    assert "rms_norm_eps" in refused(TRAIN, **with_file(rms_norm_eps=0.1))
    assert "softcapping" in refused(TRAIN, **with_file(final_logit_softcapping=30))
    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok", chat_template="{{ messages }}")
    tokenizer.save_pretrained(copy / "tok")
    flags = short(prepared, copy) | {"tokenizer": copy / "tok"}
    assert "the tokenizer" in refused(TRAIN, **flags)
    run(TRAIN, **flags, overwrite=True)
    assert AutoTokenizer.from_pretrained(copy / "model").chat_template == "{{ messages }}"


def test_tokens_made_again_under_their_fingerprint_are_other_data(prepared, tmp_path):
    def encode(name):
        shutil.rmtree(tmp_path / "tokens", ignore_errors=True)
        text = write(tmp_path / "a.jsonl", [{"text": row["text"][:20]} for row in documents(20, name)])
        run(ENCODE, input=text, output=tmp_path / "tokens", tokenizer=prepared / "tok", max_length=32)
        write(tmp_path / "tokens/manifest.json", [manifest(tmp_path / "tokens") | {"fingerprint": "the same"}])

    encode("old")
    flags = short(prepared, tmp_path, max_steps=1) | {"datasets": tmp_path / "tokens"}
    run(TRAIN, **flags, separate_runs=True)
    (old,) = (tmp_path / "checkpoints").iterdir()
    encode("new")
    assert "holds other tokens" in refused(TRAIN, **flags | {"checkpoint": old}, set="training.max_steps=2")
    assert "the content of" in refused(TRAIN, **flags, separate_runs=True)
    run(TRAIN, **flags, separate_runs=True, overwrite=True)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2
    assert "already finished" in run(TRAIN, **flags, separate_runs=True)
    branch = {"checkpoint": tmp_path / "branch", "output": tmp_path / "branched", "branch_from": old}
    run(TRAIN, **flags | branch, set="training.max_steps=2")
    assert len({json.dumps(each["data"][0]["contents"]) for each in manifest(tmp_path / "branched")["stretches"]}) == 2


# Damage


def test_every_file_has_its_checksum(reference):
    files = snapshot(step(reference, 4))
    record = json.loads(files.pop("trainer.json"))
    assert record["checksums"] == {name: hashlib.sha256(content).hexdigest()[:32] for name, content in files.items()}


def edit_step(path):
    path.write_text(path.read_text().replace('"step": 4', '"step": 5'))


DAMAGE = {
    "a bit of the state": ("state/__0_0.distcp", flip_bit),
    "a digit of the record": ("trainer.json", edit_step),
    "a bit of the metadata": ("state/.metadata", flip_bit),
    "a bit of the config": ("config.json", flip_bit),
    "a cut file": ("state/__0_0.distcp", lambda path: os.truncate(path, 100)),
    "a missing file": ("metrics.jsonl", os.remove),
    "a cut record": ("trainer.json", lambda path: os.truncate(path, 100)),
    "a missing record": ("trainer.json", os.remove),
}


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[full] * (n > 1)) for n, kind in enumerate(DAMAGE)])
def test_a_damaged_checkpoint_is_never_read_and_the_one_before_stands_in(prepared, reference, copy, kind):
    name, damage = DAMAGE[kind]
    damage(step(copy, 4) / name)
    damaged = snapshot(step(copy, 4))
    assert "already finished" in run(TRAIN, **short(prepared, copy))
    shutil.rmtree(copy / "model")
    assert name in refused(EXPORT, checkpoint=copy / "checkpoints", output=copy / "exported")
    assert name in refused("distributed/validate", model=copy / "checkpoints", step=4, datasets=prepared / "validation")
    with pytest.raises(UserError, match=name):
        read_weights(step(copy, 4))
    assert name in run(TRAIN, **short(prepared, copy))
    assert (history(copy), weight_bytes(copy)) == (history(reference), weight_bytes(reference))
    assert snapshot(copy / "checkpoints/damaged-1/step-00000004") == damaged


def test_without_a_whole_checkpoint_nothing_starts_anew(prepared, copy):
    for number in (2, 4):
        flip_bit(step(copy, number) / "state/__0_0.distcp")
    flags, before = short(prepared, copy, max_steps=6), snapshot(copy)
    assert "no earlier checkpoint" in refused(TRAIN, **flags)
    assert "is damaged" in refused(TRAIN, **flags | {"checkpoint": copy / "new", "branch_from": step(copy, 4)})
    assert "is damaged" in refused(REWIND, checkpoint=copy / "checkpoints", to_step=2)
    assert snapshot(copy) == before


@full
def test_skipped_batches_stay_skipped_when_the_rewound_checkpoint_is_damaged(prepared, copy):
    run(REWIND, checkpoint=copy / "checkpoints", skip="5")
    skipped = Checkpoint.open(step(copy, 4)).streams[-1].skipped
    flip_bit(step(copy, 4) / "state/__0_0.distcp")
    run(TRAIN, **short(prepared, copy, max_steps=6))
    assert Checkpoint.open(step(copy, 6)).streams[-1].skipped == skipped != {}


def test_a_checkpoint_without_checksums_continues(prepared, copy):
    as_released(step(copy, 4))
    run(TRAIN, **short(prepared, copy, max_steps=6, learning_rate=1e-4))
    first, second = manifest(copy / "model")["stretches"]
    assert (first["reconstructed"], first["last_step"], first["training"]["learning_rate"]) == (True, 4, 3e-3)
    assert "reconstructed" not in second


def test_metadata_that_would_run_code_is_refused(copy):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(copy / "made"),)

    as_released(step(copy, 4))
    path = step(copy, 4) / "state/.metadata"
    path.write_bytes(pickle.dumps(Maker()).ljust(path.stat().st_size))
    assert "no description of tensors" in refused(EXPORT, checkpoint=step(copy, 4), output=copy / "exported")
    assert not (copy / "made").exists()


# The tokenizer, its ids and the experts


def test_a_qwen2_model_encodes_text_as_its_data_was_encoded(prepared, tmp_path):
    expected = AutoTokenizer.from_pretrained(prepared / "tok").encode(TEXT)
    run(TRAIN, **short(prepared, tmp_path, KNOWN["qwen2"], max_steps=1, milestone_steps=1))
    for folder in (tmp_path / "model", step(tmp_path, 1)):
        assert AutoTokenizer.from_pretrained(folder).encode(TEXT) == expected

    as_released(step(tmp_path, 1))
    path = step(tmp_path, 1) / "tokenizer_config.json"
    path.write_text(path.read_text().replace('"trust_remote_code"', '"an_unrelated_name"'))
    assert AutoTokenizer.from_pretrained(step(tmp_path, 1)).encode(TEXT) != expected
    run(EXPORT, checkpoint=step(tmp_path, 1), output=tmp_path / "exported")
    assert AutoTokenizer.from_pretrained(tmp_path / "exported").encode(TEXT) == expected


@full
def test_a_tokenizer_stays_itself_through_any_chain_of_families(prepared, tmp_path):
    run(PIECES, input=prepared / "raw", output=tmp_path / "pieces", vocab_size=400)
    for origin in (prepared / "tok", tmp_path / "pieces"):
        own, folder = AutoTokenizer.from_pretrained(origin), origin
        assert not pin_tokenizer(load_tokenizer(str(origin)), AutoConfig.for_model("llama"))
        for family in ("qwen2", "qwen2", "llama", "qwen3_5_moe_text", "phi3"):
            tokenizer, config = load_tokenizer(str(folder)), AutoConfig.for_model(family)
            pin_tokenizer(tokenizer, config)
            folder = tmp_path / f"{folder.name}-{family}"
            for part in (config, tokenizer):
                part.save_pretrained(folder)
            for trust in (False, True):
                loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
                assert loaded.encode(TEXT) == own.encode(TEXT)
                assert (loaded.get_vocab(), loaded.special_tokens_map) == (own.get_vocab(), own.special_tokens_map)


@pytest.mark.parametrize("family", ["modernbert", "modernbert-decoder", "longformer", "eurobert", "xglm", "flaubert"])
def test_every_special_id_of_a_new_config_is_the_tokenizers(prepared, family):
    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok")
    config = build_model_config({"model_type": family}, 400, tokenizer).to_dict()
    for key, value in config.items():
        if key.endswith("_token_id") and value is not None:
            own = getattr(tokenizer, key, None)
            assert value == own if own is not None else value in tokenizer.all_special_ids, key


def test_foreign_ids_are_replaced_where_inherited_and_refused_where_given(prepared, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok")
    AutoConfig.for_model(
        **SMALL, vocab_size=400, bos_token_id=0, eos_token_id=[0, 3], pad_token_id=399
    ).save_pretrained(tmp_path)
    config = build_model_config({"name_or_path": str(tmp_path)}, 400, tokenizer)
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (1, [0, 3], 2)
    write(tmp_path / "generation_config.json", [{"eos_token_id": [399], "top_k": 399}])
    assert GenerationSettings.from_pretrained(tmp_path, tokenizer).values == {"eos_token_id": 0, "top_k": 399}
    with pytest.raises(UserError, match="eos_token_id is 399"):
        build_model_config(SMALL | {"eos_token_id": 399}, 400, tokenizer)
    with pytest.raises(UserError, match="text model alone: gemma3_text"):
        build_model_config({"model_type": "gemma3", "text_config": {"num_hidden_layers": 1}}, 400, tokenizer)


@pytest.mark.parametrize(
    "section",
    [
        {"model_type": "deepseek_v3", "first_k_dense_replace": 0},
        {"model_type": "qwen2_moe"},
        {"model_type": "gpt_oss"},
        {"model_type": "doge", "is_moe": True},
    ],
)
def test_experts_that_the_trainer_cannot_balance_are_refused(section):
    section = section | {"num_hidden_layers": 1}
    with pytest.raises(UserError, match="cannot balance"):
        check_balanced(build_model_config(section, 100, None), section)


def test_a_balance_weight_of_zero_must_be_asked_for(prepared, tmp_path):
    without = KNOWN["mixtral"] | {"router_aux_loss_coef": 0.0}
    flags = short(prepared, tmp_path, {"config_file": str(write(tmp_path / "model.json", [without]))})
    assert "nothing balances" in refused(TRAIN, **flags)
    for asked in ("model.router_aux_loss_coef=0.0", "training.allow_unbalanced_experts=true"):
        assert action(run(TRAIN, **flags, set=asked, dry_run=True)) == "run"
    dense = {"model_type": "deepseek_v3", "first_k_dense_replace": 1, "num_hidden_layers": 1}
    check_balanced(build_model_config(dense, 100, None), dense)


if __name__ == "__main__":
    main(__file__)
