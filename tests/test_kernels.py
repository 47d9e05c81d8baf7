"""The choice of kernels, their trials, FP8, and the steps that must not wait for the device."""

import ast
import json
import os
import re
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from llm_foundry.distributed.dataloader.documents import Documents
from llm_foundry.distributed.modeling import fp8, recurrent_layers
from llm_foundry.distributed.modeling.architecture import build_model_config
from llm_foundry.distributed.modeling.checks import verify_model
from llm_foundry.distributed.modeling.kernel_selection import HUB_FLASH_3, DeviceInfo, select_kernels
from llm_foundry.distributed.ops import attention
from llm_foundry.distributed.training.loop import Pretrainer
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.utils.errors import FoundryError, UserError

import fake_gpu
from helpers import PACK, TRAIN, main, refused, run
from training_helpers import KNOWN, LLAMA, WORLD, build, gradients, metrics, packed, random_documents, run_flags

A100, H100, B200, V100 = (8, 0), (9, 0), (10, 0), (7, 0)
FLASH = {2: "flash_attn.flash", 3: "flash_attn_interface", 4: "flash_attn.cute"}
FP8 = {"fp8_emulate": True, "fp8_min_features": 16}


def chosen(capability, section=LLAMA, dtype=torch.bfloat16, **settings):
    model = build_empty_model(build_model_config(section, 100, None))
    training = TrainingConfig(**{"torch_compile": False} | settings)
    return select_kernels(model, training, DeviceInfo(WORLD.device, capability, dtype)).names


@pytest.mark.parametrize(
    ("capability", "installed", "expected"),
    [
        (H100, [2, 3, 4], "flash_attention_3"),
        (H100, [2, 4], "flash_attention_4"),
        (B200, [2, 3, 4], "flash_attention_4"),
        (A100, [2, 4], "flash_attention_2"),
        (A100, [4], "sdpa"),  # torch's own fails its trial on a CPU
        (V100, [2, 3, 4], "sdpa"),
        (None, [2, 3, 4], "sdpa"),
    ],
)
def test_attention_follows_the_card_and_what_is_installed(monkeypatch, capability, installed, expected):
    fake_gpu.install(monkeypatch, *(FLASH[version] for version in installed))
    assert chosen(capability, KNOWN["qwen3"])["attention"] == expected


def test_torch_2_11_has_variable_length_attention_with_grouped_heads_and_a_window(monkeypatch, caplog):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", fake_gpu.varlen_attn_of_torch_2_11)
    assert chosen(A100, KNOWN["qwen3"])["attention"] == "torch_varlen"
    assert "is not used" not in caplog.text


def test_the_hubs_flash_attention_3_is_taken_only_once_it_is_downloaded(monkeypatch, tmp_path, caplog):
    kernels = pytest.importorskip("kernels")
    fake_gpu.install(monkeypatch, FLASH[2])
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path))
    assert chosen(H100)["attention"] == "flash_attention_2"
    assert "is not used" not in caplog.text
    built = {tmp_path: SimpleNamespace(flash_attn_varlen_func=sys.modules["flash_attn"].flash_attn_varlen_func)}
    monkeypatch.setattr(kernels, "install_kernel", lambda name, local_files_only, **_: local_files_only and tmp_path)
    monkeypatch.setattr(kernels, "get_local_kernel", built.get)
    assert [chosen(card)["attention"] for card in (H100, B200)] == [HUB_FLASH_3, "flash_attention_2"]


def test_dropout_and_float32_narrow_the_choice(monkeypatch):
    fake_gpu.install(monkeypatch, "flash_attn")
    dropping = LLAMA | {"attention_dropout": 0.1}
    assert chosen(H100, dropping)["attention"] == "flash_attention_2"
    assert chosen(H100, dtype=torch.float32)["attention"] == "sdpa"
    with pytest.raises(UserError, match="no attention_dropout"):
        chosen(H100, dropping, attn_implementation="flash_attention_3")


@pytest.mark.parametrize(
    ("capability", "section", "settings", "message"),
    [
        (None, LLAMA, {"attn_implementation": "flash_attention_2"}, "flash_attention_2, which needs a GPU"),
        (A100, LLAMA, {"attn_implementation": "flash_attention_4"}, r"compute capability 8\.0"),
        (H100, LLAMA, {"attn_implementation": "flash_attention_3"}, "flash_attn_interface, which is not installed"),
        (H100, LLAMA, {"use_liger_kernel": True}, "liger_kernel.*, which is not installed"),
        (H100, KNOWN["qwen3_5_text"], {"use_recurrent_kernels": True}, "fla.*, which is not installed"),
        (A100, LLAMA, {"fp8": "tensorwise"}, r"compute capability 8\.0"),
        (None, KNOWN["mixtral"] | {"intermediate_size": 43}, {"use_grouped_mm": True}, "failed: strides"),
        (H100, LLAMA | {"model_type": "phi"}, {"use_liger_kernel": True}, "not available for phi"),
    ],
)
def test_a_kernel_that_was_asked_for_and_cannot_be_had_is_an_error(monkeypatch, capability, section, settings, message):
    for library in ("flash_attn_interface", "liger_kernel", "fla"):
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UserError, match=message):
        chosen(capability, section, **settings)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            {"cu_seqlens_q": torch.tensor([0, 192, 384], dtype=torch.int32), "max_seqlen_q": 192, "max_seqlen_k": 192},
            "leaks",
        ),
        ({"softmax_scale": 8**-0.5}, "differs"),
        ({"window_size": (5, 0)}, "differs"),
    ],
)
def test_a_faulty_kernel_fails_its_trial(monkeypatch, caplog, fault, message):
    """A kernel that lets packed documents see each other must not be chosen."""
    fake_gpu.install(monkeypatch, FLASH[3], spoil=lambda given: given | fault)
    fake_gpu.install(monkeypatch, FLASH[2])
    assert chosen(H100, KNOWN["mistral"])["attention"] == "flash_attention_2"
    assert f"flash_attention_3 is not used, since its trial at start-up {message}" in caplog.text
    with pytest.raises(UserError, match=message):
        chosen(H100, KNOWN["mistral"], attn_implementation="flash_attention_3")


@pytest.mark.parametrize("name", KNOWN)
def test_each_family_computes_the_same_with_all_fast_kernels(monkeypatch, name):
    """All that was chosen is called."""
    section, batch = KNOWN[name] | {"initializer_range": 0.05}, packed(*random_documents(7, 17, 2, 22), rows=2)
    plain = build(section, bf16=True)
    expected = gradients(plain(batch), plain)
    calls = fake_gpu.install(monkeypatch, "")
    monkeypatch.setattr(DeviceInfo, "detect", lambda device, bf16: DeviceInfo(device, H100, torch.bfloat16))
    fast = build(section, torch_compile=False)
    try:
        verify_model(fast, WORLD, 16, packed_data=True)
        calls.clear()
        found = gradients(fast(batch), fast)
    finally:
        fast.patches.undo()
    assert "PyTorch" not in fast.kernel_names.values()
    assert len(set(calls)) == len(fast.kernel_names.keys() - {"compile", "grouped_product"})
    ours, theirs = (torch.cat([grad.flatten() for grad in each]) for each in (found, expected))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_a_run_leaves_no_kernel_in_transformers_for_the_next_phase(prepared, tmp_path, monkeypatch):
    from transformers.models.llama import modeling_llama

    calls, own = fake_gpu.install(monkeypatch, "liger"), modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(DeviceInfo, "detect", lambda device, bf16: DeviceInfo(device, (7, 0), torch.float32))
    run(TRAIN, **run_flags(prepared, tmp_path, max_steps=1))
    assert "liger_kernel.transformers.functional.liger_rope" in calls
    assert modeling_llama.apply_rotary_pos_emb is own


def test_a_rank_with_other_kernels_is_named(caplog):
    class ThreeRanks(type(WORLD)):
        def all_gather(self, names):
            return [names, names, names | {"attention": "torch_varlen"}]

    verify_model(build(LLAMA), ThreeRanks(WORLD.device), 16, packed_data=True)
    assert "Rank 2 has other kernels (attention: torch_varlen)" in caplog.text


def test_torchs_own_flash_attention_takes_our_arguments():
    """Its shapes are all that it has without a GPU."""
    documents = Documents.from_positions(torch.arange(8).repeat(1, 2)).map(lambda tensor: tensor.to("meta"))
    query, key = (torch.empty(16, heads, 8, device="meta", requires_grad=True) for heads in (4, 2))
    output = attention.load_torch_varlen()(query, key, key, documents, 0.3, 5, 0.0)
    assert [grad.shape for grad in torch.autograd.grad(output.sum(), [query, key])] == [query.shape, key.shape]


def test_a_fast_path_that_differs_from_the_models_own_code_ends_the_run(monkeypatch):
    mamba2 = recurrent_layers.mamba2
    monkeypatch.setattr(recurrent_layers, "mamba2", lambda *arguments, **keywords: 1.1 * mamba2(*arguments, **keywords))
    with pytest.raises(FoundryError, match="fast path does not give the logits"):
        verify_model(build(KNOWN["granitemoehybrid"]), WORLD, 16, packed_data=True)


def test_the_reference_at_start_up_uses_no_kernel_of_its_own():
    verify_model(objective := build(KNOWN["mixtral"] | {"intermediate_size": 43}), WORLD, 16, packed_data=True)
    assert objective.kernel_names["grouped_product"] == "PyTorch"
    hybrid, family = build(KNOWN["qwen3_5_text"]), sys.modules["transformers.models.qwen3_5.modeling_qwen3_5"]
    usual = family.torch_chunk_gated_delta_rule
    with hybrid.reference_mode():
        assert family.torch_chunk_gated_delta_rule.__code__.co_filename == family.__file__
    assert family.torch_chunk_gated_delta_rule is usual


def test_the_log_says_what_was_chosen_and_a_step_can_be_traced(prepared, tmp_path):
    printed = run(TRAIN, **run_flags(prepared, tmp_path, KNOWN["qwen3_5_moe_text"], max_steps=3, profile_step=2))
    assert re.search(r"Attention: sdpa \(flash_attention_3, .*, torch_varlen: needs a GPU\)", printed)
    assert "Grouped product: grouped_mm (passed its trial" in printed
    trace = json.loads((tmp_path / "checkpoints/profile/step-2.json").read_text())
    assert "aten::_grouped_mm" in {event.get("name") for event in trace["traceEvents"]}


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_fp8_is_counted_and_its_loss_follows_the_plain_one(prepared, tmp_path, recipe):
    """FP8 runs in torchao's emulation. The key and value projections have 8 outputs."""
    model = LLAMA | {"num_key_value_heads": 1}
    run(TRAIN, **run_flags(prepared, tmp_path / "plain", model))
    assert "10 layers with" in run(TRAIN, **run_flags(prepared, tmp_path, model, fp8=recipe, **FP8))
    assert metrics(tmp_path / "plain") != metrics(tmp_path) == pytest.approx(metrics(tmp_path / "plain"), abs=0.02)
    converted = {
        name.rpartition(".")[2]
        for name, each in build(model, fp8=recipe, **FP8).named_modules()
        if fp8.is_converted(each)
    }
    assert converted == {"q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


def test_fp8_that_would_convert_nothing_is_refused(prepared, tmp_path):
    assert "would convert no layer" in refused(TRAIN, **run_flags(prepared, tmp_path, fp8="rowwise", fp8_emulate=True))
    run(PACK, input=prepared / "tokens", output=tmp_path / "odd", seq_len=24)
    flags = run_flags(prepared, tmp_path, fp8="rowwise", **FP8) | {"validation": tmp_path / "odd"}
    assert "multiple of 16" in refused(TRAIN, **flags)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe_text", "granitemoehybrid"])
def test_only_a_step_that_logs_reads_a_value_from_the_device(prepared, tmp_path, monkeypatch, name):
    """Values that the host made itself, such as counts of tokens, are float64. Batches come from a thread."""
    reads, step, tolist, now = set(), Pretrainer.train_step, torch.Tensor.tolist, [0]

    def note(tensor):
        if tensor.dtype != torch.float64 and threading.current_thread() is threading.main_thread():
            reads.add(now[0])

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
                masks = args[1] if function is torch.ops.aten.index.Tensor else None
                if masks is None or any(each is not None and each.dtype == torch.bool for each in masks):
                    note(args[0])
            return function(*args, **kwargs or {})

    def stepping(trainer, number, *rest):
        now[0] = number
        return step(trainer, number, *rest)

    monkeypatch.setattr(Pretrainer, "train_step", stepping)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: note(tensor) or tolist(tensor))
    settings = {"max_steps": 6, "logging_steps": 3, "optim": "muon", "gradient_accumulation_steps": 2}
    with Reads():
        run(TRAIN, **run_flags(prepared, tmp_path, KNOWN[name], **settings))
    assert reads == {0, 3, 6}


@pytest.mark.full
@pytest.mark.skipif(not all(map(find_spec, ("triton", "liger_kernel", "fla"))), reason="needs Triton, Liger and FLA")
def test_the_real_triton_kernels_pass_their_trials_in_the_interpreter():
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("triton_on_cpu.py")], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    outcomes = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(outcome["error"] < 1e-4, outcome["leak"]) for outcome in outcomes] == [(True, 0)] * 6


@pytest.mark.full
@pytest.mark.skipif("KERNEL_SOURCES" not in os.environ, reason="needs the unpacked libraries in $KERNEL_SOURCES")
@pytest.mark.parametrize("path", fake_gpu.SIGNATURES)
def test_the_stand_ins_have_the_signatures_of_the_libraries(path):
    package, _, name = path.rpartition(".")
    file = {"flash_attn": "flash_attn/flash_attn_interface", "flash_attn_interface": "hopper/flash_attn_interface"}
    pattern = (
        f"{file[package]}.py" if package in file else f"{package.removesuffix('.functional').replace('.', '/')}/*.py"
    )
    sources = list(Path(os.environ["KERNEL_SOURCES"]).rglob(pattern))
    # Version 2 ships a draft of version 4, which fails its trial.
    trees = [
        ast.parse(each.read_text()) for each in sources if not (each.parents[1] / "flash_attn_interface.py").exists()
    ]
    found = [node for tree in trees for node in tree.body if getattr(node, "name", None) == name]
    expected = fake_gpu.SIGNATURES[path].split()
    assert {tuple(each.arg for each in node.args.args[: len(expected)]) for node in found} == {tuple(expected)}


if __name__ == "__main__":
    main(__file__)
