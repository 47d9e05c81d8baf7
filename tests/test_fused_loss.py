"""The fused loss, compiled and padded, against autograd, and the bytes that it and an expert layer move."""

import json

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from llm_foundry.distributed.dataloader.batches import MicroBatch
from llm_foundry.distributed.modeling import fused_loss
from llm_foundry.distributed.modeling.fused_loss import LogitTransform, TrainedRows, fused_cross_entropy
from llm_foundry.tools.benchmarks.byte_counter import ByteCounter

from helpers import main, run
from training_helpers import LLAMA, build, gradients

PLAIN, CAPPED = LogitTransform(), LogitTransform(2.0, 3.0)
FULL = pytest.mark.full


@pytest.fixture(autouse=True)
def small_padded_chunks(monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setitem(fused_loss.CHUNK_LOGITS, "cpu", 64 * 8)
    monkeypatch.setitem(fused_loss.VOCABULARY_MULTIPLE, "cpu", 64)


def make_inputs(tokens=30, vocabulary=50):
    shapes = (tokens, 8), (vocabulary, 8), (vocabulary,)
    targets = torch.randint(vocabulary, (tokens,)).masked_fill(torch.rand(tokens) < 0.3, -100)
    return *(torch.randn(shape, requires_grad=True) for shape in shapes), targets


def assert_equals_autograd(backend, transform, with_bias, bf16, vocabulary=50, tokens=70):
    hidden, weight, bias, targets = make_inputs(tokens, vocabulary)
    bias.data -= 0 if transform.cap else 100  # so that a padded logit of 0 would take all probability
    logits = (hidden @ weight.T + (bias if with_bias else 0)) * transform.scale
    logits = transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits
    expected = cross_entropy(logits, targets, reduction="sum")
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        found = fused_cross_entropy(hidden, weight, bias if with_bias else None, targets, transform, None, backend)
    leaves, tolerance = [hidden, weight, bias][: 2 + with_bias], 3e-2 if bf16 else 2e-5
    assert found.item() == pytest.approx(expected.item(), rel=tolerance)
    for ours, theirs in zip(*(torch.autograd.grad(loss / 3, leaves) for loss in (found, expected)), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("backend", [None, "eager"])
@pytest.mark.parametrize("transform", [PLAIN, LogitTransform(0.5), CAPPED])
@pytest.mark.parametrize(("with_bias", "bf16"), [(False, True), (True, False)])
@pytest.mark.parametrize("tokens", [70, 7], ids=["chunks", "one chunk"])
def test_padding_and_compiling_leave_the_loss_and_its_gradients(backend, transform, with_bias, bf16, tokens):
    assert_equals_autograd(backend, transform, with_bias, bf16, tokens=tokens)


@FULL
@pytest.mark.parametrize("case", [(PLAIN, False, True, 64), (PLAIN, True, False, 50), (CAPPED, True, True, 50)])
def test_inductors_kernels_give_the_loss_and_its_gradients(case):
    assert_equals_autograd("inductor", *case)


@pytest.mark.parametrize("backend", [None, "eager"])
def test_of_a_frozen_head_only_the_trained_rows_get_gradients(backend):
    hidden, weight, bias, targets = make_inputs()
    expected = cross_entropy((hidden @ weight.T + bias) / 2, targets, reduction="sum")
    ids = torch.tensor([3, 49])
    rows = TrainedRows(ids, weight[ids], bias[ids])
    found = fused_cross_entropy(hidden, weight.detach(), bias.detach(), targets, LogitTransform(0.5), rows, backend)
    theirs = [grad[ids] for grad in torch.autograd.grad(expected, [weight, bias])]
    torch.testing.assert_close(list(torch.autograd.grad(found, [rows.weight, rows.bias])), theirs)


def test_one_graph_trains_and_one_validates_whatever_the_number_of_targets():
    backend = CompileCounter()
    for tokens in (30, 3, 16, 0, 45):
        hidden, weight, bias, targets = make_inputs(tokens)
        loss = fused_cross_entropy(hidden, weight, bias, targets, CAPPED, None, backend)
        loss.backward()
        assert weight.grad.any() == bias.grad.any() == bool(tokens)
        with torch.no_grad():
            assert fused_cross_entropy(hidden, weight, bias, targets, CAPPED, None, backend) == loss
    assert backend.frame_count == 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=FULL)])
def test_a_compiled_masked_model_gives_the_eager_gradients_for_any_number_of_targets(backend):
    section = {key: value for key, value in LLAMA.items() if key != "num_key_value_heads"} | {"model_type": "roberta"}
    section |= {"pad_token_id": 1, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    plain, compiled = build(section), build(section, torch_compile=True, torch_compile_backend=backend)
    assert compiled.masked
    assert compiled.fused
    ids, positions = torch.randint(3, 100, (2, 12)), torch.arange(12).expand(2, -1)
    for count in (11, 1, 0, 4):
        targets = ids.masked_fill(torch.randperm(24).view(2, 12) >= count, -100)
        batch = MicroBatch.from_tensors(ids, positions, targets)
        torch.testing.assert_close(*(gradients(each(batch), each) for each in (compiled, plain)), atol=1e-5, rtol=1e-4)


def test_on_a_gpu_the_products_are_aligned_and_sum_the_weights_gradient_themselves(monkeypatch):
    seen = []

    class Cublas(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.addmm.dtype_out:  # which a CPU lacks
                total, left, right, dtype = args
                assert (total.dtype, left.dtype, right.dtype) == (dtype, torch.bfloat16, torch.bfloat16)
                seen.append(("addmm", left.shape[0]))
                return torch.addmm(total, left.to(dtype), right.to(dtype), **kwargs)
            if function is torch.ops.aten.mm.out:
                seen.append(("mm", max(args[1].shape)))
            return function(*args, **kwargs or {})

    monkeypatch.setattr(fused_loss, "has_float32_output", lambda _: True)
    with Cublas():
        assert_equals_autograd(None, PLAIN, False, True, tokens=30)
    assert seen == [("mm", 64), ("mm", 64), ("addmm", 64)] * 4


def test_the_counter_sees_what_fusing_saves():
    def formula(values):
        return (values * 2 + 1).relu()

    values, eager, fused = torch.empty(1000), ByteCounter(), ByteCounter()
    with eager:
        formula(values)
    with fused:
        torch.compile(formula, backend=fused.backend)(values)
    assert (eager.outside_products, fused.outside_products) == (3 * 8000, 8000)


def test_compiling_leaves_12_bytes_a_logit_and_halves_an_expert_layers(full):
    flags = {"expert_degrees": 1} | ({} if full else {"vocabularies": 50_257})
    lines = [
        json.loads(line) for line in run("tools/benchmarks/memory_traffic", **flags).splitlines() if line[0] == "{"
    ]
    assert len(lines) == (8 if full else 4)
    for line in lines:
        eager, compiled = line["eager"]["outside"], line["compiled"]["outside"]
        assert 4 < compiled <= 12 < eager if "vocabulary" in line else 0 < compiled <= eager / 2


if __name__ == "__main__":
    main(__file__)
