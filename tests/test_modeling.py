"""Initial weights, the fused loss and the isolation of packed documents, against transformers' own code."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from llm_foundry.distributed.modeling import fused_loss
from llm_foundry.distributed.modeling.architecture import build_model_config
from llm_foundry.distributed.modeling.checks import verify_model
from llm_foundry.distributed.modeling.families import FAMILIES
from llm_foundry.distributed.modeling.flops import count_active_parameters, count_flops_per_token
from llm_foundry.distributed.modeling.fused_loss import LogitTransform, fused_cross_entropy
from llm_foundry.distributed.modeling.gpu_specs import find_gpu_spec
from llm_foundry.distributed.training import profiling
from llm_foundry.distributed.training.loop import Pretrainer
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.utils.errors import UserError

from helpers import PACK, TRAIN, main, run
from training_helpers import KNOWN, LLAMA, WORLD, build, gradients, metrics, packed, random_documents, run_flags

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = KNOWN | {
    "capped logits": LLAMA | {"model_type": "gemma2", "head_dim": 8, "final_logit_softcapping": 0.2},
    "output bias": LLAMA | {"model_type": "phi"},
    "learned positions": SMALL | {"model_type": "gpt2"},
    "set by a constructor": LLAMA | {"model_type": "apertus"},
    "no position ids": SMALL | {"model_type": "bloom"},
    "recurrent": {"model_type": "mamba", "hidden_size": 32, "num_hidden_layers": 2},
}
UNPACKED = ["no position ids", "recurrent"]


@pytest.fixture
def two_documents():
    return random_documents(7, 9)


def test_every_family_of_the_fast_path_is_tested():
    assert KNOWN.keys() == FAMILIES


@pytest.mark.parametrize("name", [name for name in MODELS if name not in UNPACKED])
def test_packed_loss_and_gradients_equal_those_of_each_document_alone(name):
    """The reference is an untouched model. Documents end inside a recurrence's chunk, at its end and beyond it."""
    objective = build(
        MODELS[name]
        | {"initializer_range": 0.1}
        | ({"router_aux_loss_coef": 0.0} if "num_experts_per_tok" in MODELS[name] else {})
    )
    verify_model(objective, WORLD, 16, packed_data=True)
    assert (objective.fused, objective.packed) == (True, True)
    ordinary = build_empty_model(build_model_config(MODELS[name], 100, None), "cpu").eval()
    ordinary.load_state_dict(objective.eval().model.state_dict())
    documents = random_documents(7, 2, 55, 140, 6, 70)
    alone = sum(
        ordinary(input_ids=ids[None], labels=ids[None], use_cache=False).loss * (len(ids) - 1) for ids in documents
    )
    ours = objective(packed(*documents))
    torch.testing.assert_close(ours, alone)
    for found, expected in zip(gradients(ours, objective), gradients(alone, ordinary), strict=True):
        assert (found - expected).norm() <= 1e-4 * expected.norm() + 1e-5


@pytest.mark.parametrize(
    ("name", "attention"), [*((name, "auto") for name in KNOWN), ("llama", "eager"), ("qwen3_5_text", "eager")]
)
def test_editing_one_document_leaves_the_logits_of_the_others_unchanged(name, attention):
    """The batch has two rows."""
    objective, documents = build(KNOWN[name], attn_implementation=attention), random_documents(7, 66, 7, 80)
    edited = [documents[0], (documents[1] + 1) % 100, *documents[2:]]
    before, after = (objective.compute_logits(packed(*each, rows=2)).flatten(0, 1) for each in (documents, edited))
    change = (before - after).abs().amax(1)
    assert change[7:73].min() > 1e-3
    # An expert's product may round by how many rows it has.
    assert max(change[:7].max(), change[73:].max()) <= (1e-6 if objective.routing else 0)


@pytest.mark.parametrize("name", UNPACKED)
def test_a_model_that_cannot_keep_documents_apart_takes_one_per_row_only(name, two_documents):
    with pytest.raises(UserError, match=r"see each other.*encode\.py --max-length"):
        verify_model(build(MODELS[name]), WORLD, 16, packed_data=True)
    verify_model(objective := build(MODELS[name]), WORLD, 16, packed_data=False)
    ids, padding = two_documents
    batch = packed(ids, padding)
    batch.targets[:, 7:] = -100
    torch.testing.assert_close(objective(batch), objective.model(input_ids=ids[None], labels=ids[None]).loss * 6)


@pytest.mark.parametrize("name", MODELS)
def test_initial_weights_are_distributed_as_in_an_ordinary_build(name):
    model = build(MODELS[name]).model
    ordinary = AutoModelForCausalLM.from_config(model.config)
    assert dict(model.named_parameters()).keys() == dict(ordinary.named_parameters()).keys()  # the same ties
    for key, weight in model.named_parameters():
        expected = ordinary.get_parameter(key)
        if expected.numel() > 500 or len(expected.unique()) == 1:
            assert weight.square().mean().item() == pytest.approx(expected.square().mean().item(), rel=0.35), key
    for key, buffer in model.named_buffers():
        assert torch.equal(buffer, ordinary.get_buffer(key)), key


def test_a_weight_depends_on_the_seed_and_its_name_alone():
    base, deeper, reseeded = (
        build(LLAMA | {"num_hidden_layers": layers}, seed).model.state_dict()
        for layers, seed in ((2, 0), (3, 0), (2, 1))
    )
    assert all(torch.equal(value, deeper[name]) for name, value in base.items())
    matrices = [name for name, value in base.items() if value.ndim == 2]
    assert not any(torch.equal(base[name], reseeded[name]) for name in matrices)
    assert len({base[name].sum().item() for name in matrices}) == len(matrices)


def test_a_transform_that_the_fused_loss_does_not_know_is_noticed(two_documents):
    objective = build(LLAMA)

    def cap(_, __, output):
        output.logits = 30 * torch.tanh(output.logits / 30)  # invisible at a new model's scale

    objective.model.register_forward_hook(cap)
    verify_model(objective, WORLD, 16, True)
    assert not objective.fused
    assert objective(packed(*two_documents)) == objective.compute_plain_loss(packed(*two_documents))


def test_a_model_that_sees_the_future_is_refused():
    with pytest.raises(UserError, match="sees later tokens"):
        verify_model(
            build({"model_type": "xlnet", "d_model": 32, "n_layer": 1, "n_head": 4, "d_head": 8}), WORLD, 16, True
        )


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5), LogitTransform(2.0, 3.0)])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("bf16", [False, True])
def test_the_fused_loss_equals_cross_entropy(monkeypatch, transform, with_bias, bf16):
    monkeypatch.setitem(fused_loss.CHUNK_LOGITS, "cpu", 50 * 7)
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(*shape, requires_grad=True) for shape in ((30, 8), (50, 8), (50,)))
    targets = torch.randint(50, (30,)).masked_fill(torch.rand(30) < 0.3, -100)
    logits = (hidden @ weight.T + (bias if with_bias else 0)) * transform.scale
    expected = cross_entropy(
        transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits, targets, reduction="sum"
    )
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        found = fused_cross_entropy(hidden, weight, bias if with_bias else None, targets, transform)
    leaves, tolerance = [hidden, weight, bias][: 2 + with_bias], 3e-2 if bf16 else 1e-5
    assert found.item() == pytest.approx(expected.item(), rel=tolerance)
    for ours, theirs in zip(
        torch.autograd.grad(found / 3, leaves), torch.autograd.grad(expected / 3, leaves), strict=True
    ):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def test_a_step_never_holds_all_logits(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            Largest.elements = max(Largest.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setitem(fused_loss.CHUNK_LOGITS, "cpu", 16 * 5000)
    objective = build(LLAMA | {"vocab_size": 5000})
    with Largest():
        objective(packed(torch.arange(100), torch.arange(100))).backward()
    assert Largest.elements == 5000 * 32  # the embedding; all logits would be 5000 x 200


def test_flops_follow_the_formula_and_cards_are_known_by_name():
    model = build_empty_model(build_model_config(LLAMA, 100, None))
    assert count_flops_per_token(model, 64) == 6 * (model.num_parameters() - 100 * 32) + 12 * 2 * 4 * 8 * 32.5
    names = ["NVIDIA A100-SXM4-80GB", "NVIDIA A40", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "A40short"]
    assert [find_gpu_spec(name).teraflops for name in names] == [312, 150, 989, 756, 150]
    assert (find_gpu_spec("NVIDIA A100-SXM4-40GB").gibibytes, find_gpu_spec("NVIDIA RTX A4000")) == (39, None)


@pytest.mark.parametrize("window", [5, 40])
def test_mfu_counts_the_pairs_that_attention_computes_in_the_real_batches(prepared, tmp_path, monkeypatch, window):
    """The reference is the mask of each row, in a layer with a window and in one without."""
    run(PACK, input=prepared / "split/train", output=tmp_path / "rows", seq_len=96)
    section, step, batches = KNOWN["qwen3"] | {"sliding_window": window}, Pretrainer.train_step, []
    monkeypatch.setattr(Pretrainer, "train_step", lambda *given: batches.append(given[2]) or step(*given))
    monkeypatch.setattr(profiling, "get_peak_flops", lambda device: 1.0)
    flags = run_flags(prepared, tmp_path, section, max_steps=4, logging_steps=4, gradient_accumulation_steps=2)
    run(TRAIN, **flags | {"datasets": tmp_path / "rows"})
    pairs, back = 0, torch.arange(96)[:, None] - torch.arange(96)
    for micro in (micro for batch in batches for micro in batch.micro_batches):
        ids = micro.documents.document_ids
        seen = (ids[:, :, None] == ids[:, None]) & (back >= 0) & micro.attention_mask[:, :, None]
        pairs += int(seen.sum() + (seen & (back < window)).sum())
    model = build_empty_model(build_model_config(section, 400, None))
    per_token = 6 * (model.num_parameters() - 400 * 32) + 12 * 4 * 8 * pairs / metrics(tmp_path, "tokens")[-1]
    assert metrics(tmp_path, "mfu")[0] / metrics(tmp_path, "tokens_per_second")[0] == pytest.approx(per_token, rel=1e-3)
    assert per_token < 0.99 * count_flops_per_token(model, 96)


def test_flops_of_experts_equal_torchs_count_and_hybrids_add_up_by_layer():
    objective = build(KNOWN["mixtral"], use_grouped_mm=False)
    with FlopCounterMode(display=False) as counter:  # it does not know the CPU's attention
        objective.compute_plain_loss(packed(*random_documents(16))).backward()
    assert count_flops_per_token(objective.model, 0) == pytest.approx(counter.get_total_flops() / 16, rel=0.04)
    assert objective.model.num_parameters() - count_active_parameters(objective.model) == 2 * (8 - 2) * 3 * 32 * 48
    for name, recurrence in (("qwen3_5_text", 18 * 4 * 8 * 16), ("granitemoehybrid", 12 * 4 * 8 * 16)):
        model = build_empty_model(build_model_config(KNOWN[name], 100, None))
        assert (
            count_flops_per_token(model, 64)
            == 6 * (count_active_parameters(model) - 3200) + 12 * 4 * 8 * 32.5 + recurrence
        )
    assert count_flops_per_token(build_empty_model(build_model_config(MODELS["recurrent"], 100, None)), 64) is None


@pytest.mark.parametrize("lengths", [(5, 30, 13), (16, 17, 15), (16, 16, 16)])
def test_longrope_gives_a_document_the_factors_that_it_would_get_alone(lengths):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16, "factor": 2.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    objective = build(LLAMA | {"rope_parameters": rope, "initializer_range": 0.2})
    documents = random_documents(*lengths)
    together = objective.compute_logits(packed(*documents))
    with objective.reference_mode():
        alone = torch.cat([objective.compute_logits(packed(document)) for document in documents], 1)
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


if __name__ == "__main__":
    main(__file__)
