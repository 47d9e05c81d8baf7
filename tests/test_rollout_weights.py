"""What vLLM is sent after an update, against the file that save_pretrained writes."""

from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from trl.generation.vllm_generation import VLLMGeneration

from llm_foundry.alignment.rollouts.weights import send_in_file_format
from llm_foundry.distributed.modeling.architecture import build_model_config
from llm_foundry.distributed.modeling.families import FAMILIES

import fake_vllm
from alignment_helpers import GRPO, flags_of, foreign_model, lines
from helpers import main
from training_helpers import KNOWN, LLAMA, on_ranks

# Its routers have a bias that is no parameter.
OTHERS = {"glm4_moe": LLAMA | {"model_type": "glm4_moe", "n_routed_experts": 8, "moe_intermediate_size": 8}}
MIXTRAL = {"num_local_experts": 2, "num_experts_per_tok": 2, "max_position_embeddings": 256}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def receive_weights(model, mode, monkeypatch):
    """Return what one of TRL's syncs hands to vLLM."""
    received = []

    def update_named_params(announced, named):
        received.extend(named)
        assert announced == [(name, "float32", list(weight.shape)) for name, weight in received]

    monkeypatch.setattr(VLLMGeneration, "_init_vllm", lambda _: None)
    generation = VLLMGeneration(model, Accelerator(cpu=True), None, mode=mode)
    engine = SimpleNamespace(update_named_params=update_named_params, reset_prefix_cache=lambda: None)
    engine.llm_engine = engine.model_executor = engine.driver_worker = engine.model_runner = engine.model = engine
    engine.load_weights, generation.llm, generation.vllm_client = received.extend, engine, engine
    send_in_file_format(generation)
    generation.sync_weights()
    assert len(dict(received)) == len(received)
    return {name: weight.detach().clone() for name, weight in received}


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("family", [*sorted(FAMILIES), *OTHERS])
def test_vllm_receives_the_file_of_the_updated_model(family, lora, tmp_path, monkeypatch):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(build_model_config((KNOWN | OTHERS)[family], 100, None)).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    if lora:
        stacks = STACKS if any(".experts." in name for name in model.state_dict()) else None
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["o_proj"], target_parameters=stacks))
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight) * weight.requires_grad)
    found = [receive_weights(model, mode, monkeypatch) for mode in ("colocate", "server")]
    (model.merge_and_unload() if lora else model).save_pretrained(tmp_path / "updated")
    expected = load_file(tmp_path / "updated/model.safetensors")
    assert expected.keys() == load_file(tmp_path / "model.safetensors").keys()
    torch.testing.assert_close(found, [expected, expected])


@pytest.mark.full
@pytest.mark.parametrize("sections", [{}, {"lora": {"r": 4}}], ids=["whole", "lora"])
def test_sharded_experts_reach_vllm_after_each_update(sections, tmp_path, monkeypatch):
    for name, value in fake_vllm.installed_in(tmp_path / "site").items():
        monkeypatch.setenv(name, value)
    model, sections = (
        foreign_model(tmp_path / "start", "mixtral", **MIXTRAL),
        sections | {"parallel": {"strategy": "fsdp"}},
    )
    settings = {"temperature": 0.6, "learning_rate": 3e-2, "max_steps": 3, "vllm_enable_sleep_mode": True}
    flags = flags_of(GRPO, model, tmp_path, None, sections, **settings) | {"rollouts": "colocate"}
    outcome = on_ranks(2, tmp_path, {"run": {"script": GRPO, "flags": flags}})["run"][0]
    assert outcome["code"] == 0, outcome["printed"]
    assert [0 < line["sampling/sampling_logp_difference/max"] < 0.1 for line in lines(tmp_path)] == [True] * 3


if __name__ == "__main__":
    main(__file__)
