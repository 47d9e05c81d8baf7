"""combine.py against formulas, and against mergekit's own command."""

import json
import os
import shutil
import subprocess

import pytest
import torch
import yaml
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
from safetensors.torch import save_file
from transformers import AutoTokenizer

from llm_foundry.shared.models import weights

from helpers import ROOT, TRAIN, command, main, manifest, refused, run, snapshot, write
from model_helpers import COMBINE, IDS, change, loaded, logits, permuted, saved_model, settings, tensors
from training_helpers import KNOWN, run_flags

pytestmark = pytest.mark.xdist_group("merging")
IN_CI = ("qwen3_moe", "granitemoehybrid", "qwen3_5_text", "biased", "roberta")
FAMILIES = [*IN_CI, *(pytest.param(kind, marks=pytest.mark.full) for kind in KNOWN if kind not in IN_CI)]


@pytest.fixture(scope="module")
def tokenizer(prepared):
    return AutoTokenizer.from_pretrained(prepared / "tok")


@pytest.fixture(scope="module")
def trio(tokenizer, tmp_path_factory):
    root = tmp_path_factory.mktemp("a+b@c")  # mergekit reads these signs in a name
    return [saved_model(root / name, tokenizer, seed=seed) for seed, name in enumerate(("base", "a", "b"))]


def assert_equal(folder, expected, tolerance=1e-6):
    torch.testing.assert_close(tensors(folder), expected, atol=tolerance, rtol=0)


def by_formula(formula, *folders):
    stored = [tensors(folder) for folder in folders]
    return {name: formula(*(each[name] for each in stored)) for name in stored[0]}


def slerp(a, b, t=0.25):
    angle = torch.acos(torch.cosine_similarity(a.flatten(), b.flatten(), dim=0))
    return (torch.sin((1 - t) * angle) * a + torch.sin(t * angle) * b) / torch.sin(angle)


def ties(base, *models):
    deltas = torch.stack([(model - base).flatten() for model in models])
    deltas *= deltas.abs() >= deltas.abs().topk(deltas.shape[1] // 2).values[:, -1:]
    agreeing = deltas * (deltas.sign() == deltas.sum(0).sign())
    return base + (agreeing.sum(0) / (agreeing != 0).sum(0).clamp(min=1)).view_as(base)


@pytest.mark.parametrize(
    ("flags", "formula"),
    [
        ({}, lambda base, a, b: (a + b) / 2),
        ({"method": "linear", "weights": [1, 9]}, lambda base, a, b: 0.1 * a + 0.9 * b),
        ({"method": "slerp", "weights": [3, 1]}, lambda base, a, b: slerp(a, b)),
        ({"method": "task_arithmetic"}, lambda base, a, b: (a + b) / 2),
        ({"method": "task_arithmetic", "weights": [1, -0.5]}, lambda base, a, b: a - (b - base) / 2),
        ({"method": "ties"}, ties),
    ],
)
def test_a_method_follows_its_formula(trio, tmp_path, flags, formula):
    base = trio[0] if flags.get("method") in ("task_arithmetic", "ties") else None
    run(COMBINE, models=trio[1:], base_model=base, output=tmp_path, **flags)
    assert_equal(tmp_path, by_formula(formula, *trio), 1e-5)


@pytest.mark.parametrize("method", ["dare", "dare_linear"])
def test_dare_drops_changes_by_its_seed_and_rescales_the_rest(trio, tmp_path, method):
    for name, seed in (("first", 1), ("again", 1), ("other", 2)):
        run(COMBINE, method=method, base=trio[0], models=trio[1], density=0.25, seed=seed, output=tmp_path / name)
    name = "model.embed_tokens.weight"
    base, model, first, again, other = (
        tensors(folder)[name] for folder in (*trio[:2], *(tmp_path / each for each in ("first", "again", "other")))
    )
    kept = first != base
    assert kept.float().mean() == pytest.approx(0.25, abs=0.02)
    assert ((first - base) / (model - base))[kept].median() == pytest.approx(4, rel=0.1)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.full
def test_a_merge_does_not_depend_on_pythons_hash_seed(tokenizer, tmp_path):
    base, *models = (saved_model(tmp_path / str(seed), tokenizer, "olmoe", seed) for seed in range(3))
    for seed in "12":
        words = command(COMBINE, method="dare", base=base, models=models, output=tmp_path / f"out-{seed}")
        subprocess.run(words, check=True, env=os.environ | {"PYTHONHASHSEED": seed})
    assert_equal(tmp_path / "out-1", tensors(tmp_path / "out-2"), 0)


@pytest.mark.parametrize("method", ["linear", "slerp", "task_arithmetic", "ties", "dare_ties", "dare_linear"])
def test_a_self_merge_keeps_the_logits(trio, tmp_path, method):
    base = None if method in ("linear", "slerp") else trio[0]
    density = 1 if method.startswith(("ties", "dare")) else None
    run(COMBINE, method=method, models=[trio[1], trio[1]], base=base, density=density, output=tmp_path)
    torch.testing.assert_close(logits(tmp_path), logits(trio[1]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_tensor_of_a_family_is_merged_under_its_own_name(tokenizer, tmp_path, kind):
    models = [saved_model(tmp_path / str(seed), tokenizer, kind, seed) for seed in range(2)]
    run(COMBINE, models=models, output=tmp_path / "out")
    assert_equal(tmp_path / "out", by_formula(lambda a, b: (a + b) / 2, *models))
    assert loaded(tmp_path / "out").config.tie_word_embeddings == loaded(models[0]).config.tie_word_embeddings


def test_a_yaml_with_slices_filters_and_gradients_gives_what_mergekit_gives(tokenizer, tmp_path):
    a, b = (str(saved_model(tmp_path / str(n), tokenizer, "untied", n, num_hidden_layers=4)) for n in range(2))
    first, second = ([{"model": name, "layer_range": span} for name in (a, b)] for span in ([0, 3], [3, 4]))
    t = [{"filter": "self_attn", "value": [0, 0.3, 1]}, {"filter": "mlp", "value": [1, 0.2]}, {"value": 0.4}]
    document = {"merge_method": "slerp", "base_model": a, "parameters": {"t": t}, "dtype": "float32"}
    document["slices"] = [{"sources": first}, {"sources": second, "parameters": {"t": 0.9}}]
    config = write(tmp_path / "merge.yml", yaml.dump(document).replace("\n", "\r\n").encode("utf-8-sig"))
    run(COMBINE, config=config, output=tmp_path / "ours")
    run_merge(MergeConfiguration.model_validate(document), str(tmp_path / "stock"), MergeOptions(quiet=True))
    assert_equal(tmp_path / "ours", tensors(tmp_path / "stock"), 0)


def test_the_example_runs_and_flags_win_over_it(trio, tmp_path):
    text = (ROOT / "merge/configs/base-and-instruct.yaml").read_text()
    for name, folder in (("135M-Instruct", trio[2]), ("135M", trio[1])):
        text = text.replace(f"HuggingFaceTB/SmolLM2-{name}", str(folder))
    config = write(tmp_path / "example.yaml", text.encode())
    run(COMBINE, config=config, output=tmp_path / "as-is")
    assert_equal(tmp_path / "as-is", by_formula(lambda a, b: (0.1 * a + 0.9 * b).bfloat16(), *trio[1:]), 1e-2)
    run(COMBINE, config=config, weights=[1, 0], dtype="float32", output=tmp_path / "changed")
    assert_equal(tmp_path / "changed", tensors(trio[1]))


def test_the_dtype_is_kept_and_sums_are_rounded_once(tokenizer, tmp_path):
    models = [saved_model(tmp_path / str(seed), tokenizer, seed=seed, dtype=torch.bfloat16) for seed in range(3)]
    run(COMBINE, method="task_arithmetic", base=models[0], models=models[1:], weights=[1, 1], output=tmp_path / "out")
    assert_equal(tmp_path / "out", by_formula(lambda c, a, b: (a.double() + b - c).bfloat16(), *models), 0)
    assert loaded(tmp_path / "out").dtype == torch.bfloat16


def test_the_last_checkpoints_are_averaged_and_the_result_can_be_trained(prepared, tmp_path):
    flags = run_flags(prepared, tmp_path, max_steps=3, save_steps=1, milestone_steps=2)
    run(TRAIN, **flags)
    before = snapshot(flags["checkpoint"])
    run(COMBINE, checkpoint=flags["checkpoint"], last=2, output=tmp_path / "mean")
    last = flags["checkpoint"] / "step-00000002", flags["output"]
    assert_equal(tmp_path / "mean", by_formula(lambda a, b: (a + b) / 2, *last))
    assert snapshot(flags["checkpoint"]) == before
    assert "holds 3 checkpoint(s), not 4" in refused(
        COMBINE, checkpoint=flags["checkpoint"], last=4, output=tmp_path / "x"
    )
    assert "Name one, such as" in refused(COMBINE, models=[flags["checkpoint"], last[1]], output=tmp_path / "x")
    run(TRAIN, **run_flags(prepared, tmp_path / "more", {"name_or_path": str(tmp_path / "mean")}, max_steps=1))


def test_a_rerun_goes_by_the_weights_and_not_by_their_path(trio, tmp_path):
    a, b = (shutil.copytree(folder, tmp_path / folder.name) for folder in trio[1:])
    before, out = snapshot(a), tmp_path / "out"
    assert json.loads(run(COMBINE, models=[a, b], output=out, dry_run=True))["action"] == "run"
    assert not out.exists()
    run(COMBINE, models=[a, b], output=out)
    assert "already finished" in run(COMBINE, models=trio[1:], output=out)
    assert "would change the input" in refused(COMBINE, models=[a, b], output=a, overwrite=True)
    shutil.copy(trio[0] / "model.safetensors", b)
    assert "inputs differ: model 2" in refused(COMBINE, models=[a, b], output=out)
    run(COMBINE, models=[a, b], output=out, overwrite=True)
    assert_equal(out, by_formula(lambda a, b: (a + b) / 2, *trio[:2]))
    assert snapshot(a) == before
    assert manifest(out)["counts"]["models"] == 2


def test_other_forms_of_the_same_weights_merge_and_shards_load(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 40_000)
    models = [saved_model(tmp_path / str(seed), tokenizer, "gpt2", seed) for seed in range(3)]
    expected = by_formula(lambda a, b, c: (a + b + c) / 3, *models)
    bare = {name.removeprefix("transformer."): each for name, each in tensors(models[0]).items()}  # as on the Hub
    save_file(bare, models[0] / "model.safetensors", {"format": "pt"})
    torch.save(loaded(models[1]).state_dict(), models[1] / "pytorch_model.bin")
    (models[1] / "model.safetensors").unlink()
    run(COMBINE, models=models, output=tmp_path / "out")
    assert len(list(tmp_path.glob("out/model-*.safetensors"))) > 2
    assert_equal(tmp_path / "out", expected)
    assert logits(tmp_path / "out").isfinite().all()


def test_permuted_ids_are_refused_or_aligned_by_token(tokenizer, tmp_path):
    first = saved_model(tmp_path / "first", tokenizer, "phi")
    other, order = permuted(tokenizer)
    second = saved_model(tmp_path / "second", other, "phi")
    moved = {
        name: each[torch.tensor(order).argsort()] if len(each) == 400 else each for name, each in tensors(first).items()
    }
    save_file(moved, second / "model.safetensors", {"format": "pt"})
    assert "different vocabularies" in refused(COMBINE, models=[first, second], output=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    run(COMBINE, models=[first, second], tokenizer_source=second, output=tmp_path / "out")
    torch.testing.assert_close(logits(tmp_path / "out", torch.tensor(order)[IDS])[..., order], logits(first))
    assert settings(tmp_path / "out", "generation_config")["eos_token_id"] == other.eos_token_id


def test_a_union_keeps_added_tokens_and_the_chat_models_template_and_stops(prepared, tmp_path):
    plain, chatty = (AutoTokenizer.from_pretrained(prepared / "tok") for _ in range(2))
    plain.chat_template = None
    plain.add_tokens(["<plain>"])
    chatty.add_tokens(["<|turn|>", "<|tool|>"], special_tokens=True)
    base, chat = saved_model(tmp_path / "base", plain), saved_model(tmp_path / "chat", chatty, seed=1)
    change(chat, "generation_config", eos_token_id=[400], temperature=0.6)
    run(COMBINE, models=[base, chat], tokenizer_source="union", output=(out := tmp_path / "out"))
    merged = AutoTokenizer.from_pretrained(out)
    assert merged.convert_ids_to_tokens([400, 401, 402]) == ["<|turn|>", "<|tool|>", "<plain>"]
    assert merged.chat_template == chatty.chat_template
    assert settings(out, "generation_config").items() >= {"eos_token_id": [400], "temperature": 0.6}.items()
    a, b, rows = (loaded(folder).lm_head.weight for folder in (base, chat, out))
    torch.testing.assert_close(rows, torch.cat([(a[:400] + b[:400]) / 2, b[400:], a[400:]]))


@pytest.mark.parametrize("method", ["linear", "slerp"])
def test_the_heavier_model_gives_its_config_and_a_difference_is_named(tokenizer, tmp_path, method):
    models = [saved_model(tmp_path / str(n), tokenizer, max_position_embeddings=n) for n in (64, 128)]
    for shares, expected in (([9, 1], 64), ([1, 9], 128)):
        printed = run(COMBINE, method=method, models=models, weights=shares, output=tmp_path / "out", overwrite=True)
        assert f"max_position_embeddings: {expected} -> " in printed
        assert settings(tmp_path / "out")["max_position_embeddings"] == expected


def test_the_result_stops_where_either_parent_does_and_keeps_spare_rows(tokenizer, tmp_path):
    models = [saved_model(tmp_path / str(seed), tokenizer, seed=seed, vocab_size=448) for seed in range(2)]
    change(models[1], "generation_config", eos_token_id=[6, 0])
    run(COMBINE, models=models, tokenizer_source="base", output=tmp_path / "out")
    assert settings(tmp_path / "out", "generation_config")["eos_token_id"] == [0, 6]
    assert settings(tmp_path / "out")["vocab_size"] == 448


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 64}, "is (48, 32) in one and (64, 32) in the other"),
        ({"num_hidden_layers": 3}, "has model.layers.2."),
        ({"tie_word_embeddings": False}, "ties its head"),
        ({"vocab_size": 448}, "--tokenizer-source aligns"),
        ({"kind": "mistral"}, "the other a MistralForCausalLM"),
    ],
)
def test_a_mismatch_is_refused_before_any_work(trio, tokenizer, tmp_path, changes, message):
    other = saved_model(tmp_path / "other", tokenizer, **changes)
    assert message in refused(COMBINE, models=[trio[0], other], output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stored: stored.pop("model.norm.weight"), "lacks 1 of its weights"),
        (lambda stored: stored["model.norm.weight"].fill_(torch.nan), "model.norm.weight came out with NaN"),
        (lambda stored: stored.update({"lm_head.weight": torch.ones(400, 32)}), "stores other values"),
        (lambda stored: stored.update({"model.norm.weight": torch.ones(3)}), "but its file has (3,)"),
    ],
)
def test_damaged_weights_give_no_model(trio, tmp_path, damage, message):
    damage(stored := tensors(other := shutil.copytree(trio[1], tmp_path / "other")))
    save_file({name: each.clone() for name, each in stored.items()}, other / "model.safetensors", {"format": "pt"})
    assert message in refused(COMBINE, models=[trio[0], other], output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: ties", "needs --base-model"),
        ("weights: [1, -1]", "add up to 0"),
        ("weights: [1]", "one number for each of the 2"),
        ("density: 0.5", "--density is for TIES and DARE"),
        ("base_model: BASE", "takes no --base-model"),
        ("merge_method: ties", "requires a base"),
        ("merge_method: tie", "Did you mean 'ties'"),
        ("merge_methd: ties", "Did you mean 'merge_method'"),
        ("parameters: {densty: 0.5}", "Did you mean 'density'"),
        ("parameters: {weight: heavy}", "'heavy'"),
        ("parameters: {weight: [{filter: attn.c_proj, value: 1}]}", "is in no tensor's name"),
        ("merge_method: ties\nbase_model: BASE\nparameters: {density: '50'}", "not 50"),
        ("dtype: bf16", "Did you mean 'bfloat16'"),
        ("tokenizer_source: BASE", "none of the merged models"),
        ("tokenizer: {tokens: {<new>: {force: true}}}", "needs a source"),
        ("tokenizer: {tokens: {<new>: {source: 3}}}", "tokenizer: a model"),
        ("chat_template: chatmll", "no template"),
        ("models: [{model: BASE, weight: 1}]", "unknown key 'weight'"),
        ("merge_method: passthrough\nslices: [{sources: [{model: BASE, layer_range: [1, 2]}]}]", "mergekit-yaml"),
    ],
)
def test_a_wrong_setting_is_named(trio, tmp_path, text, message):
    config = write(tmp_path / "merge.yaml", text.replace("BASE", str(trio[0])).encode())
    models = None if "model:" in text.replace("base_model", "") else trio[1:]
    assert message in refused(COMBINE, config=config, models=models, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_yaml_can_give_a_new_token_the_row_of_another(trio, tmp_path):
    source = {"kind": "model_token", "model": str(trio[0]), "token_id": 9}
    tokens = {"source": "base", "tokens": {"<new>": {"source": source}}, "pad_to_multiple_of": 64}
    config = write(tmp_path / "merge.json", json.dumps({"tokenizer": tokens, "chat_template": "alpaca"}).encode())
    run(COMBINE, config=config, models=trio[:2], output=tmp_path / "out")
    rows = loaded(tmp_path / "out").lm_head.weight
    assert len(rows) == 448
    torch.testing.assert_close(rows[400], loaded(trio[0]).lm_head.weight[9])
    assert "### Instruction" in AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


def test_base_as_the_source_means_a_model_of_that_name(tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved_model(tmp_path / "chat", permuted(tokenizer)[0])
    saved_model(tmp_path / "base", tokenizer)
    run(COMBINE, models=["chat", "base/"], tokenizer_source="base", output="out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab() == tokenizer.get_vocab()


def test_new_weights_are_noticed_in_shards_of_any_name(trio, tmp_path):
    other = shutil.copytree(trio[1], tmp_path / "other")
    shard = (other / "model.safetensors").rename(other / "pytorch_model-1.safetensors")
    write(
        other / weights.INDEX_NAME,
        json.dumps({"weight_map": dict.fromkeys(tensors(other), shard.name)}).encode(),
    )
    run(COMBINE, models=[trio[0], other], output=tmp_path / "out")
    shutil.copyfile(trio[2] / "model.safetensors", shard)
    assert "inputs differ" in refused(COMBINE, models=[trio[0], other], output=tmp_path / "out")
    write(other / weights.INDEX_NAME, b"{}")
    assert "lists no shards" in refused(COMBINE, models=[trio[0], other], output=tmp_path / "out")


if __name__ == "__main__":
    main(__file__)
