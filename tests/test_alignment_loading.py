"""Loading models shard by shard in post-training, on real ranks."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from llm_foundry.alignment.base_model import BaseModel
from llm_foundry.alignment.training.fsdp import load_shards

from alignment_helpers import DPO, GRPO, REWARD, SFT, assert_same_run, flags_of, foreign_model
from helpers import main, run
from model_helpers import saved_model
from training_helpers import KNOWN, on_ranks

FSDP = {"parallel": {"strategy": "fsdp"}}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}  # fewer than the ranks
CASES = {
    "tied": (DPO, "llama", {"tie_word_embeddings": True}, None),
    "experts": (REWARD, "mixtral", EXPERTS, None),
    "lora": (SFT, "llama", {"tie_word_embeddings": True}, {"r": 4}),
    "lora head": (REWARD, "qwen3", {}, {"r": 4}),
    "lora experts": (SFT, "mixtral", EXPERTS, {"r": 4}),
    "dora": (SFT, "llama", {}, {"r": 4, "use_dora": True}),
    "saved modules": (SFT, "llama", {}, {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]}),
}


@pytest.mark.parametrize("kind", [*KNOWN, "gpt2", "phi"])
def test_a_rank_keeps_its_rows_of_the_layers_and_all_else_is_as_transformers_loads_it(kind, prepared, tmp_path):
    base = BaseModel.open(str(saved_model(tmp_path, prepared / "tok", kind, dtype=torch.bfloat16)))
    model = load_shards(base, torch.float32, SimpleNamespace(fsdp=True, world_size=2, process_index=1))
    whole = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(dict(model.named_buffers()), dict(whole.named_buffers()), atol=0, rtol=0)
    for (name, weight), expected in zip(model.named_parameters(), whole.parameters(), strict=True):
        if weight.ndim > 1 and (".layers." in name or ".h." in name):
            assert weight.untyped_storage().nbytes() == 4
            assert torch.equal(weight.own_rows, expected[(len(expected) + 1) // 2 :])
        else:
            assert torch.equal(weight, expected)


def test_three_ranks_with_uneven_shards_train_as_one_does(tmp_path, full):
    """These models get new tokens for their template, and a reward model a new head."""
    jobs = {}
    for name, (script, kind, config, lora) in list(CASES.items())[: None if full else 3]:
        model, sections = (
            foreign_model(tmp_path / name / "base", kind, **config),
            FSDP | ({"lora": lora} if lora else {}),
        )
        for place, rows in (("one", 6), ("three", 2)):
            options = {"per_device_train_batch_size": rows, "max_steps": 2, "adam_epsilon": 1e-4}
            jobs[name] = {
                "script": script,
                "flags": flags_of(script, model, tmp_path / name / place, None, sections, **options),
            }
            if place == "one":
                run(script, **jobs[name]["flags"])
    for name, outcomes in on_ranks(3, tmp_path, jobs).items():
        assert [rank["code"] for rank in outcomes] == [0] * 3, outcomes[0]["printed"]
        assert_same_run(tmp_path / name / "three", tmp_path / name / "one", 1e-4, ["loss", "grad_norm"])


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.full)])
def test_a_ranks_memory_falls_as_ranks_are_added(ranks, tmp_path, full):
    width, layers = (512, 16) if full else (256, 12)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    model = AutoModelForCausalLM.from_pretrained(
        folder := foreign_model(tmp_path / "base", **sizes), dtype=torch.bfloat16
    )
    model.save_pretrained(folder)  # so that loading has to convert it, and cannot just map its file
    cases = {"dpo": (DPO, {}, 2), "sft": (SFT, {}, 1), "lora": (SFT, {"lora": {"r": 2}}, 1)}
    cases |= {"reward": (REWARD, {}, 1), "grpo": (GRPO, {}, 2)}
    jobs = {}
    for name, (script, sections, _) in list(cases.items())[: None if full else 1]:
        options = {"beta": 0.1} if script == GRPO else {}
        flags = flags_of(script, folder, tmp_path / name, None, FSDP | sections, **options)
        jobs[name] = {"script": script, "flags": flags, "hooks": ["aligning_memory"]}
    shares = {}
    for name, outcomes in on_ranks(ranks, tmp_path, jobs).items():
        assert "Sharded." in outcomes[0]["printed"], outcomes[0]["printed"]
        rise, whole = max(rank["rise"] for rank in outcomes), 4 * model.num_parameters() * cases[name][2]
        print(f"{name} on {ranks} ranks: {rise / 2**20:.0f} MiB of {whole / 2**20:.0f}")
        shares[name] = rise / whole
    assert all(0.8 / ranks < share < 1 / ranks + 0.2 for share in shares.values()), shares


if __name__ == "__main__":
    main(__file__)
