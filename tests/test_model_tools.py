"""Resizing, resetting and inspecting a model."""

import json
import math

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from helpers import ROOT, TRAIN, main, manifest, refused, run, snapshot
from model_helpers import INSPECT, RESET, RESIZE, loaded, logits, permuted, saved_model, settings, tensors
from training_helpers import KNOWN, run_flags

MIXERS = (".self_attn.", ".attn.", ".attention.", ".linear_attn.", ".mamba.")
IN_CI = ("llama", "gpt2", "roberta", "granitemoehybrid", "qwen3_5_moe_text")
FAMILIES = [*IN_CI, *(pytest.param(kind, marks=pytest.mark.full) for kind in KNOWN if kind not in IN_CI)]


def printed_json(script, **flags):
    printed = run(script, **flags)
    return json.loads(printed[printed.index("{") :])


def changed(before, after):
    old, new = tensors(before), tensors(after)
    assert {name: each.dtype for name, each in old.items()} == {name: each.dtype for name, each in new.items()}
    return {name for name in old if not torch.equal(old[name], new[name])}


@pytest.mark.parametrize("kind", ["llama", "untied", "phi", "roberta"])
def test_resizing_keeps_old_logits_ties_and_the_heads_bias(prepared, tmp_path, kind):
    model, out = saved_model(tmp_path / "model", prepared / "tok", kind), tmp_path / "out"
    before = snapshot(model)
    run(RESIZE, model=model, add_tokens="<b>", add_special_tokens="<|new|>", pad_to_multiple_of=64, output=out)
    old, new = logits(model), logits(out)
    torch.testing.assert_close(new[..., :400], old, atol=1e-6, rtol=0)
    torch.testing.assert_close(new[..., 400:], old.mean(-1, keepdim=True).expand(-1, -1, 48), atol=1e-5, rtol=0)
    resized, tokenizer = loaded(out), AutoTokenizer.from_pretrained(out)
    is_tied = resized.get_input_embeddings().weight is resized.get_output_embeddings().weight
    assert (is_tied, resized.config.vocab_size) == (kind in ("llama", "roberta"), 448)
    assert tokenizer.encode("<b><|new|>") == [400, 401]
    assert tokenizer.decode([400, 401], skip_special_tokens=True) == "<b>"
    assert snapshot(model) == before


def test_missing_tokens_are_listed_and_get_rows(prepared, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok")
    tokenizer.add_tokens(["<b>", "<a>"])
    model = saved_model(tmp_path / "model", tokenizer, vocab_size=400)
    assert "2 without a row; 0 spare rows\n  '<b>' '<a>'" in run(INSPECT, model=model)
    run(RESIZE, model=model, output=tmp_path / "out")
    fit = printed_json(INSPECT, model=tmp_path / "out", json=True)["tokenizer"]
    assert fit == {"tokens": 402, "spare_rows": 0, "tokens_without_row": []}
    assert "already finished" in run(RESIZE, model=model, output=tmp_path / "out")


def test_spare_rows_are_reused_or_dropped_and_used_ones_never(prepared, tmp_path):
    model, out = saved_model(tmp_path / "model", prepared / "tok", vocab_size=448), tmp_path / "out"
    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok")
    tokenizer.add_special_tokens({"eos_token": "<|stop|>"})
    tokenizer.save_pretrained(tmp_path / "more")
    run(RESIZE, model=model, tokenizer=tmp_path / "more", size=402, output=out)
    old, new = (loaded(folder).lm_head.weight for folder in (model, out))
    torch.testing.assert_close(new, torch.cat([old[:400], old[:400].mean(0, keepdim=True), old[401:402]]))
    assert settings(out, "generation_config")["eos_token_id"] == [400, 0]
    assert settings(out)["eos_token_id"] == 400
    assert "would decode" in refused(RESIZE, model=model, add_tokens="olá", output=tmp_path / "x")
    assert "needs 400 rows" in refused(RESIZE, model=model, size=399, output=tmp_path / "x")
    permuted(AutoTokenizer.from_pretrained(model))[0].save_pretrained(tmp_path / "other")
    assert "merge/transplant.py" in refused(RESIZE, model=model, tokenizer=tmp_path / "other", output=tmp_path / "x")


@pytest.mark.parametrize("kind", FAMILIES)
def test_resetting_changes_exactly_the_listed_tensors_which_are_all_but_attention(prepared, tmp_path, kind):
    model, out = saved_model(tmp_path / "model", prepared / "tok", kind, dtype=torch.bfloat16), tmp_path / "out"
    listed = printed_json(RESET, model=model, output=out, dry_run=True)["settings"]["reset"]
    assert not out.exists()
    run(RESET, model=model, output=out)
    assert changed(model, out) == set(listed) == set(manifest(out)["settings"]["reset"])
    assert set(listed) == {name for name in tensors(model) if not any(part in name for part in MIXERS)}
    assert loaded(out).get_input_embeddings().weight.float().std().item() == pytest.approx(0.02, rel=0.1)


def test_patterns_choose_whole_parts_of_names_and_the_seed_fixes_the_values(prepared, tmp_path):
    model = saved_model(tmp_path / "model", prepared / "tok", num_hidden_layers=11)
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        run(
            RESET,
            model=model,
            reset=["layers.1", "lm_head"],
            keep=["attention", "*norm"],
            seed=seed,
            output=tmp_path / name,
        )
    expected = {
        "model.embed_tokens.weight",
        *(f"model.layers.1.mlp.{part}_proj.weight" for part in ("up", "down", "gate")),
    }
    assert changed(model, tmp_path / "a") == changed(tmp_path / "a", tmp_path / "c") == expected
    assert not changed(tmp_path / "a", tmp_path / "b")
    assert "'atention' matches no weight" in refused(RESET, model=model, keep="atention", output=tmp_path / "x")
    assert "nothing to reset" in refused(RESET, model=model, keep="*", output=tmp_path / "x")


def test_the_trainer_takes_a_resized_and_reset_checkpoint(prepared, tmp_path):
    run(TRAIN, **run_flags(prepared, tmp_path, max_steps=1))
    run(RESIZE, model=tmp_path / "checkpoints/step-00000001", pad_to_multiple_of=64, output=tmp_path / "resized")
    torch.testing.assert_close(logits(tmp_path / "resized")[..., :400], logits(tmp_path / "model"))
    run(RESET, model=tmp_path / "resized", output=tmp_path / "reset")
    run(TRAIN, **run_flags(prepared, tmp_path / "again", {"name_or_path": str(tmp_path / "reset")}, max_steps=1))
    assert settings(tmp_path / "again/model")["vocab_size"] == 448


def test_parameters_equal_those_in_the_files(prepared, tmp_path):
    model = saved_model(tmp_path, prepared / "tok", "qwen3_moe")
    sizes = {name: each.numel() for name, each in tensors(model).items()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    for given in (model, model / "config.json"):
        report = printed_json(INSPECT, model=given, json=True)
        assert report["parameters"] == sum(sizes.values()) == sum(report["parts"].values())
        assert report["active_parameters"] == report["parameters"] - experts * 6 // 8
        assert (report["parts"]["experts"], report["parts"]["head"]) == (experts, sizes["lm_head.weight"])


@pytest.mark.parametrize(("kind", "total", "active"), [("mixtral", 46.7, 12.9), ("qwen2_moe", 14.3, 2.7)])
def test_parameters_equal_the_published_ones_also_for_a_family_that_the_trainer_lacks(tmp_path, kind, total, active):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)  # the defaults are Mixtral-8x7B and Qwen1.5-MoE-A2.7B
    report = printed_json(INSPECT, model=tmp_path, json=True)
    assert [round(report[key] / 1e9, 1) for key in ("parameters", "active_parameters")] == [total, active]


def test_hyperparameters_follow_the_formula():
    flags = {"config": ROOT / "distributed/configs/tiny.toml", "set": "model.hidden_size=256", "tokens": "5.3b"}
    found = printed_json(INSPECT, **flags, seq_len=512, json=True)["training"]
    compute = (72 * 3 * 256**2 + 12 * 3 * 256 * 512) * 5.3e9
    assert (found["compute"], found["learning_rate"]) == pytest.approx((compute, 0.3118 * compute**-0.125))
    assert found["global_batch_tokens"] == 2 ** round(math.log2(0.292 * compute**0.3271)) == 131072
    assert "global batch of 131,072 tokens" in run(INSPECT, **flags, seq_len=512)
    assert "Give --model" in refused(INSPECT)


if __name__ == "__main__":
    main(__file__)
