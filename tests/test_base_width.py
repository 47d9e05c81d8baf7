"""training.base_width, against muP as it is usually written."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from llm_foundry.distributed.training.optimizer import ShardedOptimizer
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig

from helpers import TRAIN, manifest, refused, run
from training_helpers import KNOWN, LLAMA, WORLD, build, run_flags, weight_bytes

IDS = torch.randint(100, (4, 12), generator=torch.Generator().manual_seed(0))


def get_loss(logits):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), IDS[:, 1:].flatten())


def build_stock(section, **training):
    ours = build(section, **training).model
    model = AutoModelForCausalLM.from_config(ours.config, attn_implementation="eager")
    model.load_state_dict(ours.state_dict())
    return model


def make_optimizer(model, **training):
    return ShardedOptimizer(model, TrainingConfig(**training), ParallelLayout(ParallelConfig(), WORLD))


@pytest.mark.parametrize("tied", [True, False])
def test_training_equals_mup_with_a_multiplier_on_the_logits(tied):
    section = LLAMA | {"tie_word_embeddings": tied}
    ours, plain = build_stock(section, base_width=8), build_stock(section)
    optimizer = make_optimizer(
        ours, base_width=8, learning_rate=0.01, weight_decay=2, max_grad_norm=0, adam_epsilon=1e-20
    )
    groups = []
    for name, weight in plain.named_parameters():
        if "proj" in name:
            weight.data /= 2
            groups.append({"params": [weight], "lr": 0.01 / 4, "weight_decay": 2 * 4})
        else:
            groups.append({"params": [weight], "weight_decay": 2 * (name == "lm_head.weight")})
    reference = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-20)
    for step in range(1, 6):
        get_loss(ours(IDS).logits).backward()
        optimizer.step(step, 1.0)
        get_loss(plain(IDS).logits / 4).backward()
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(ours(IDS).logits, plain(IDS).logits / 4, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", sorted(KNOWN.keys() - {"gemma3_text"}))
def test_every_family_scales_its_matrices_and_its_last_norm_alone(family):
    plain, scaled = build(KNOWN[family]).model, build(KNOWN[family], base_width=8).model
    hidden = torch.linspace(-1, 1, 32)
    torch.testing.assert_close(scaled.model.norm(hidden), plain.model.norm(hidden) / 4)
    for name, weight in plain.model.layers.named_parameters():
        is_matrix = weight.ndim > 1 and "conv" not in name
        assert torch.equal(scaled.model.layers.get_parameter(name), weight / 2 if is_matrix else weight), name
    assert torch.equal(scaled.model.embed_tokens.weight, plain.model.embed_tokens.weight)
    assert torch.equal(scaled.lm_head.weight, plain.lm_head.weight)


def test_muons_steps_do_not_shrink_with_the_width():
    moved = []
    for base_width in (None, 8):
        weight = (model := build_stock(LLAMA)).model.layers[0].mlp.up_proj.weight
        get_loss(model(IDS).logits).backward()
        make_optimizer(model, optim="muon", base_width=base_width).step(1, 1.0)
        moved.append(weight)
    assert torch.equal(*moved)


def test_it_changes_nothing_at_the_base_width_and_is_not_recorded_unless_given(prepared, tmp_path):
    for name, base_width in (("plain", None), ("same", 32)):
        run(TRAIN, **run_flags(prepared, tmp_path / name, max_steps=5, base_width=base_width))
    assert weight_bytes(tmp_path / "same") == weight_bytes(tmp_path / "plain")
    assert "base_width" not in manifest(tmp_path / "plain/model")["settings"]["training"]


def test_a_continued_run_and_a_pretrained_model_are_not_scaled_again(prepared, tmp_path):
    settings = {"base_width": 8, "lr_scheduler_type": "constant"}
    run(TRAIN, **run_flags(prepared, tmp_path / "whole", max_steps=8, **settings))
    for steps in (5, 8):
        run(TRAIN, **run_flags(prepared, tmp_path / "parts", max_steps=steps, **settings))
    assert weight_bytes(tmp_path / "parts") == weight_bytes(tmp_path / "whole")
    model = {"name_or_path": str(tmp_path / "whole/model")}
    run(TRAIN, **run_flags(prepared, tmp_path / "again", model, max_steps=1, **settings))  # at a rate of 0
    assert weight_bytes(tmp_path / "again") == weight_bytes(tmp_path / "whole")


def test_what_has_no_rule_is_refused(prepared, tmp_path):
    gemma = run_flags(prepared, tmp_path, KNOWN["gemma3_text"], base_width=8)
    assert "no rule for gemma3_text" in refused(TRAIN, **gemma, dry_run=True)
    assert "no rule for [lora]" in refused(TRAIN, **run_flags(prepared, tmp_path, sections={"lora": {}}, base_width=8))
