"""Compiled layers: one graph each, whatever the documents."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

from llm_foundry.distributed.modeling import fused_loss
from llm_foundry.distributed.modeling.architecture import build_model_config
from llm_foundry.distributed.modeling.kernel_selection import DeviceInfo, select_kernels
from llm_foundry.distributed.ops.cpu_attention import cpu_attention
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.utils.errors import UserError

import fake_gpu
from helpers import main
from training_helpers import KNOWN, LLAMA, build, finish_ranks, gradients, packed, random_documents, start_ranks

BATCHES = [packed(*random_documents(*lengths), rows=2) for lengths in [(7, 17, 2, 22), (24, 24), (1,) * 24 + (3, 21)]]
DENSE = [name for name, model in KNOWN.items() if "num_experts_per_tok" not in model and "qwen3_5" not in name]
GRAPHS = []


@torch._dynamo.register_backend
def counting(graph, inputs):
    GRAPHS.append(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def build_compiled(monkeypatch, section, backend="counting", **training):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, fullgraph=True))
        return build(section, torch_compile=True, torch_compile_backend=backend, **training)


def assert_same_gradients(compiled, plain, batch, tolerance):
    ours, theirs = (torch.cat([grad.flatten() for grad in gradients(each(batch), each)]) for each in (compiled, plain))
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def count_graphs(compiled, plain, tolerance=1e-5):
    """Return how many graphs each batch adds. The plain loss adds none."""
    counts, compiled.fused = [], False
    for batch in BATCHES:
        GRAPHS.clear()
        assert_same_gradients(compiled, plain, batch, tolerance)
        counts.append(len(GRAPHS))
    return counts


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.full] * (name != "mistral")) for name in DENSE])
def test_a_dense_layer_is_one_graph_for_any_number_of_documents(monkeypatch, name):
    section = KNOWN[name] | {"initializer_range": 0.2}
    compiled = build_compiled(monkeypatch, section, gradient_checkpointing=name == "mistral")
    kinds = len(set(section.get("layer_types", ["one"])))
    assert count_graphs(compiled, build(section)) == [kinds, 0, 0]


@pytest.mark.full
def test_it_stays_one_graph_under_ddp_fsdp_and_context_parallelism(tmp_path):
    fsdp, recomputing = {"strategy": "fsdp"}, {"gradient_checkpointing": True}
    layouts = json.dumps([({}, {}), (fsdp, {}), ({"context": 2}, {}), (fsdp | {"context": 2}, recomputing)])
    finish_ranks(start_ranks(2, Path(__file__).with_name("compiling_ranks.py"), tmp_path / "counts.json", layouts))
    assert json.loads((tmp_path / "counts.json").read_text()) == [[1, 0, 0]] * 4


def test_torchs_own_flash_attention_is_compiled_with_its_layer(monkeypatch):
    """All of it is real but the two CUDA kernels at the bottom."""
    plain = build(KNOWN["mistral"], bf16=True)
    monkeypatch.setattr(DeviceInfo, "detect", lambda device, bf16: DeviceInfo(device, (8, 0), torch.bfloat16))
    with fake_gpu.install_torchs_flash_attention() as calls:
        compiled = build_compiled(monkeypatch, KNOWN["mistral"], attn_implementation="torch_varlen")
        calls.clear()
        assert count_graphs(compiled, plain, 0.03) == [1, 0, 0]
    assert calls == ["forward", "forward", "backward", "backward"] * len(BATCHES)


def test_a_kernel_that_cannot_be_traced_runs_between_graphs(monkeypatch):
    plain = build(LLAMA, bf16=True)
    calls = fake_gpu.install(monkeypatch, "flash_attn.cute")
    monkeypatch.setattr(DeviceInfo, "detect", lambda device, bf16: DeviceInfo(device, (9, 0), torch.bfloat16))
    compiled = build(LLAMA, torch_compile=True, torch_compile_backend="counting")
    calls.clear()
    first, *later = count_graphs(compiled, plain, 0.03)
    assert (first > 1, later, len(calls)) == (True, [0, 0], 2 * len(BATCHES))


@pytest.mark.full
@pytest.mark.parametrize("name", ["mixtral", "granitemoehybrid", "qwen3_5_text"])
def test_a_layer_of_several_graphs_is_not_compiled_anew_for_other_documents(name):
    compiled = build(KNOWN[name], torch_compile=True, torch_compile_backend="counting", gradient_checkpointing=True)
    counts = []
    for batch in BATCHES:
        GRAPHS.clear()
        compiled(batch).backward()
        counts.append(len(GRAPHS))
    assert (counts[0] > 1, counts[1:]) == (True, [0, 0])


def test_a_gpus_compiled_loss_is_given_up_if_its_gradient_is_wrong(monkeypatch):
    def choose(**training):
        model = build_empty_model(build_model_config(LLAMA, 1003, None))
        training = TrainingConfig(torch_compile_backend="eager", attn_implementation="eager", **training)
        return select_kernels(model, training, DeviceInfo(torch.device("cpu"), (8, 0), torch.bfloat16))

    def spoiled(logits, *rest, score=fused_loss._score):
        losses = score(logits, *rest)
        logits.clamp_(max=0)  # as if the other tokens' probabilities were lost
        return losses

    assert choose().compile_backend == "eager"
    monkeypatch.setattr(fused_loss, "_score", spoiled)
    assert ((kernels := choose()).compiled, kernels.compile_backend) == (True, None)
    with pytest.raises(UserError, match="the compiled loss, which differs"):
        choose(torch_compile=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpus_operator_declares_what_it_does(dtype):
    q, k, v = (torch.randn(48, heads, 8, dtype=dtype, requires_grad=True) for heads in (4, 2, 2))
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    outcome = torch.library.opcheck(
        cpu_attention, (q, k, v, BATCHES[0].documents.cu_seqlens, 0.3, 5), test_utils=checks
    )
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.full
def test_inductor_gives_the_gradients_of_eager_layers(monkeypatch):
    section = KNOWN["mistral"] | {"initializer_range": 0.2}
    compiled, plain = build_compiled(monkeypatch, section, "inductor"), build(section)
    compiled.fused = False
    assert_same_gradients(compiled, plain, BATCHES[0], 1e-5)
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in BATCHES[1:]:
            assert_same_gradients(compiled, plain, batch, 1e-5)


if __name__ == "__main__":
    main(__file__)
